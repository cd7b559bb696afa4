import numpy as np

import batchline


class Megabytes(batchline.Model):
    def stream(self, inputs, request):
        for number in range(int(inputs["X"].item())):
            yield {"Y": np.full(2**18, number, np.float32)}
