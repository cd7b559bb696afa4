import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Written for Triton, so it sees a batch as a list of requests."""

    def execute(self, requests):
        responses = []
        for request in requests:
            values = pb_utils.get_input_tensor_by_name(request, "VALUES").as_numpy()
            index = pb_utils.Tensor("INDEX", values.argmax(axis=1, keepdims=True))
            responses.append(pb_utils.InferenceResponse([index]))
        return responses
