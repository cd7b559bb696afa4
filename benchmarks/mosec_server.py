"""The workloads in mosec. Bodies are the tensors' bare bytes, which is its fastest way."""

import os
import sys
from pathlib import Path

import numpy as np
from mosec import Runtime, Server, SSEWorker, Worker

sys.path.append(str(Path(__file__).parent / "models"))


class Stage(Worker):
    def deserialize(self, data):
        x = np.frombuffer(data, np.float32)
        return x.reshape((1, 16) if x.size == 16 else (1, 3, 224, 224))

    def serialize(self, data):
        return data.tobytes()

    def forward(self, data):
        return self.compute(data) if isinstance(data, list) else self.compute([data])[0]


class AddOne(Stage):
    def compute(self, parts):
        return list((np.concatenate(parts) + 1)[:, None])


class Double(Stage):
    def compute(self, parts):
        return [x * 2 for x in parts]


class Quarter(Stage):
    def compute(self, parts):
        return [x * 0.25 for x in parts]


class Mean(Stage):
    def compute(self, parts):
        return [x.mean(axis=(2, 3)) for x in parts]


class Count(SSEWorker):
    def deserialize(self, data):
        return np.frombuffer(data, np.float32)

    def serialize(self, data):
        return b""

    def forward(self, data):
        for number in range(100):
            self.send_stream_event((data + number).tobytes().hex())
        return data


class Embed(Stage):
    def __init__(self):
        from embedder import Embedder

        super().__init__()
        self.embedder = Embedder(os.environ["EMBED_FILES"])

    def deserialize(self, data):
        return data.decode()

    def compute(self, parts):
        return list(self.embedder(parts, 32))


if __name__ == "__main__":
    # It cannot batch without waiting, so with no delay it does not batch.
    wait_ms = int(os.environ["QUEUE_DELAY_US"]) // 1000
    batching = {"max_batch_size": 32, "max_wait_time": wait_ms} if wait_ms else {}
    routes = {
        "/tiny": [Runtime(AddOne, **batching)],
        "/chain": [Runtime(AddOne, **batching) for _ in range(3)],
        "/image": [Runtime(stage, **batching) for stage in (Double, Quarter, Mean)],
        "/stream": [Runtime(Count)],
    }
    if "EMBED_FILES" in os.environ:
        routes = {"/embed": [Runtime(Embed, **batching)]}
    server = Server()
    server.register_runtime(routes)
    server.run()
