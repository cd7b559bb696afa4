import triton_python_backend_utils as pb


class TritonPythonModel:
    """Has `tiny` answer each request, and waits for one call before it makes the next."""

    def execute(self, requests):
        calls = (
            pb.InferenceRequest(model_name="tiny", inputs=r.inputs(), requested_output_names=["Y"])
            for r in requests
        )
        return [pb.InferenceResponse(call.exec().output_tensors()) for call in calls]
