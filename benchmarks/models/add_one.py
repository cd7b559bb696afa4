import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        parts = [pb_utils.get_input_tensor_by_name(r, "X").as_numpy() for r in requests]
        batch = np.concatenate(parts) + 1
        responses, start = [], 0
        for part in parts:
            rows = batch[start : start + len(part)]
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", rows)]))
            start += len(part)
        return responses
