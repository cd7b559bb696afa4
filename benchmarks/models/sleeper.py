import time

import batchline


class Sleeper(batchline.Model):
    """Adds 1, and takes as long over it as its parameter `cost_ms` says for that many `rows`."""

    def load(self):
        self.cost_ms = compile(self.config["parameters"]["cost_ms"]["string_value"], "cost", "eval")

    def predict(self, inputs, requests):
        time.sleep(eval(self.cost_ms, {"rows": len(inputs["X"])}) / 1000)
        return {"Y": inputs["X"] + 1}
