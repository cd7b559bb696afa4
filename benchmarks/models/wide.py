import batchline


class Wide(batchline.Model):
    """Adds 1, and widens or narrows its input to its output's size."""

    def predict(self, inputs, requests):
        x, [width] = inputs["X"], self.config["output"][0]["dims"]
        y = self.xp.empty((len(x), width), self.xp.float32)
        y[...] = (x if x.shape[1] == 1 else x[:, -width:]) + 1
        return {"Y": y}
