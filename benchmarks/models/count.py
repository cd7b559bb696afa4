import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """Sends its input plus 0, plus 1, and so on, 100 times."""

    def execute(self, requests):
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            sender = request.get_response_sender()
            for number in range(100):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + number)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
