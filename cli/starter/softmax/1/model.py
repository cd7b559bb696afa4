import numpy as np

import batchline


class Softmax(batchline.Model):
    """Sees a whole batch at once: the rows of all its requests, in one array."""

    def predict(self, inputs, requests):
        scores = inputs["SCORES"]
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        return {"PROBABILITIES": powers / powers.sum(axis=1, keepdims=True)}
