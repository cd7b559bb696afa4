import json

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Multiplies by its parameter `factor`, or if it has none, takes each channel's mean."""

    def initialize(self, args):
        factor = json.loads(args["model_config"])["parameters"].get("factor")
        self.factor = factor and float(factor["string_value"])

    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            y = x * self.factor if self.factor else x.mean(axis=(2, 3))
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)]))
        return responses
