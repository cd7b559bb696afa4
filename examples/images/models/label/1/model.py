import numpy as np

import batchline

TOP = 5


class Label(batchline.Model):
    """The likeliest classes of each image, best first."""

    def load(self):
        self.labels = np.array((self.directory / "labels.txt").read_bytes().splitlines(), object)

    def predict(self, inputs, requests):
        logits = inputs["LOGITS"]
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = powers / powers.sum(axis=1, keepdims=True)
        best = np.argsort(-logits, axis=1)[:, :TOP]
        return {
            "LABELS": self.labels[best],
            "PROBABILITIES": np.take_along_axis(probabilities, best, axis=1),
        }
