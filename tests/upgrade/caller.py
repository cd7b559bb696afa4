"""A client whose answers are plain data, so that it can run in another release's process.

As a script, this file is that process. So it imports only what every release makes public.
"""

import functools
import itertools
import pickle
import subprocess
import sys

import batchline


class Caller:
    def __init__(self, url):
        self._client = batchline.Client(url)

    def infer(self, model, inputs, **options):
        return dict(self._client.infer(model, inputs, **options))

    def stream(self, model, inputs, **options):
        with self._client.stream(model, inputs, **options) as responses:
            return [response["Y"].item() for response in responses]

    def submit(self, model, inputs, **options):
        """Returns the job as its model and its id, which the methods below take."""
        return model, self._client.submit(model, inputs, **options).id

    def status(self, job):
        return self._client.job(*job).status()

    def result(self, job):
        return dict(self._client.job(*job).result())

    def stored_stream(self, job, start=0, most=None):
        responses = itertools.islice(self._client.job(*job).stream(start), most)
        return [response["Y"].item() for response in responses]

    def cancel(self, job):
        return self._client.job(*job).cancel()

    def consume_one(self, model, reply_to):
        with self._client.consume(model, reply_to, group="readers") as deliveries:
            delivery = next(deliveries)
            delivery.ack()
        return delivery.request_id, delivery.response["Y"].tolist()

    def close(self):
        self._client.close()


class RemoteCaller:
    """Has the methods of `Caller`, and runs them in a process with this environment."""

    def __init__(self, url, env):
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__, url],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def close(self):
        self.process.kill()
        self.process.communicate()

    def _call(self, method, *arguments, **options):
        pickle.dump((method, arguments, options), self.process.stdin)
        self.process.stdin.flush()
        error_class, value = pickle.load(self.process.stdout)
        if error_class:
            raise getattr(batchline, error_class)(value)
        return value


def _answer_calls(caller):
    while sys.stdin.buffer.peek(1):
        method, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            answer = None, getattr(caller, method)(*arguments, **options)
        except batchline.BatchlineError as error:
            answer = type(error).__name__, str(error)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _answer_calls(Caller(sys.argv[1]))
