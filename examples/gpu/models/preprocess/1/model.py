import batchline


class Preprocess(batchline.Model):
    """Makes each image grey, and half as wide and high. `self.xp` is CuPy or numpy."""

    def load(self):
        self.weights = self.xp.asarray([0.299, 0.587, 0.114], dtype=self.xp.float32) / 255

    def predict(self, inputs, requests):
        grey = (inputs["IMAGE"].astype(self.xp.float32) * self.weights).sum(axis=3)
        return {"GREY": grey.reshape(-1, 1, 256, 2, 256, 2).mean(axis=(3, 5))}
