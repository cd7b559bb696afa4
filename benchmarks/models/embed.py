import json

import triton_python_backend_utils as pb_utils
from embedder import Embedder


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.embedder = Embedder(parameters["files"]["string_value"])
        self.group = int(parameters["group"]["string_value"])

    def execute(self, requests):
        tensors = [pb_utils.get_input_tensor_by_name(request, "TEXT") for request in requests]
        vectors = self.embedder([t.as_numpy().item().decode() for t in tensors], self.group)
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("EMBEDDING", v[None])]) for v in vectors
        ]
