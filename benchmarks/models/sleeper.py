import time

import batchline


class Sleeper(batchline.Model):
    """Adds 1, and takes as long over it as its parameter `cost_ms` says for that many `rows`."""

    def load(self):
        self.cost_ms = compile(self.config["parameters"]["cost_ms"]["string_value"], "cost", "eval")

    def predict(self, inputs, requests):
        if cost_ms := eval(self.cost_ms, {"rows": len(inputs["X"])}):
            time.sleep(cost_ms / 1000)
        return {"Y": inputs["X"] + 1}
