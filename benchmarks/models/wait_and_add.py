import json
import time

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Adds 1, after a wait of `wait_ms` that stands for a device's work on the batch."""

    def initialize(self, args):
        wait_ms = json.loads(args["model_config"])["parameters"]["wait_ms"]["string_value"]
        self.wait_s = float(wait_ms) / 1000

    def execute(self, requests):
        time.sleep(self.wait_s)
        xs = [pb_utils.get_input_tensor_by_name(each, "X").as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + 1)]) for x in xs]
