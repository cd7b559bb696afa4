import numpy as np

import batchline


class MeanPool(batchline.Model):
    """The mean over a sentence's real tokens, scaled to length 1."""

    def predict(self, inputs, requests):
        total = np.einsum("bth,bt->bh", inputs["HIDDEN"], inputs["MASK"].astype(np.float32))
        return {"EMBEDDING": total / np.linalg.norm(total, axis=1, keepdims=True)}
