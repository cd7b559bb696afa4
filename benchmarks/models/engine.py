import queue
import threading
import time

import triton_python_backend_utils as pb_utils

STEP_S, RESPONSES = 0.05, 10


class TritonPythonModel:
    """Batches inside itself, as an LLM engine does: each step serves every request that it has.

    A request gets its input plus 0, plus 1, and so on.
    """

    def initialize(self, args):
        self.arrivals = queue.SimpleQueue()
        threading.Thread(target=self.run, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            self.arrivals.put((request.get_response_sender(), x.copy(), 0))

    def run(self):
        running = []
        while True:
            while not (running and self.arrivals.empty()):
                running.append(self.arrivals.get())
            time.sleep(STEP_S)
            for sender, x, number in running:
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x + number)]))
                if number == RESPONSES - 1:
                    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            running = [(sender, x, n + 1) for sender, x, n in running if n + 1 < RESPONSES]
