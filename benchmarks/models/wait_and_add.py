import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Adds 1, after a wait that stands for a device's work on the batch."""

    def execute(self, requests):
        time.sleep(0.002)
        xs = [pb_utils.get_input_tensor_by_name(each, "X").as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + 1)]) for x in xs]
