import numpy as np

import batchline


class Dense(batchline.Model):
    """Bound by compute: each row becomes `tokens` vectors, which pass through `layers` layers."""

    def load(self):
        sizes = {name: int(p["string_value"]) for name, p in self.config["parameters"].items()}
        width, self.layers = sizes["width"], sizes["layers"]
        random = np.random.default_rng(0)
        rotation, _ = np.linalg.qr(random.standard_normal((width, width)))
        self.weights = self.xp.asarray(rotation.astype(np.float32))
        self.positions = self.xp.asarray(random.random((sizes["tokens"], width), np.float32))

    def predict(self, inputs, requests):
        x = inputs["X"]
        hidden = (x[:, None, :] + self.positions).reshape(-1, x.shape[1])
        for _ in range(self.layers):
            hidden = hidden @ self.weights
        return {"Y": hidden.reshape(len(x), -1, x.shape[1]).mean(axis=1)}
