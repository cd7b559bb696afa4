"""What `get_response_sender` returns. A sender may be used from any thread."""

import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ...scheduling.task import Task
from ...streams import ResponseStream
from .errors import TritonError, TritonModelException
from .responses import InferenceResponse
from .tensors import TritonTensor

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

#: How often a wait for a sender's response checks whether the request has been cancelled.
_POLL_S = 0.05
#: A long wait collects garbage now and then. A sender that the model has dropped into a reference
#: cycle fails its request only when it is collected.
_POLLS_PER_COLLECTION = 100


class ResponseSender:
    """Takes one request's responses, and passes each on with whether it is the last."""

    def __init__(self, task: Task, pass_on: Callable[[Any, bool], None]) -> None:
        self._task, self._pass_on = task, pass_on

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        final = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if response is None and not final:
            raise TritonModelException("send needs a response, or the final flag")
        self._pass_on(response, final)

    def is_cancelled(self) -> bool:
        return self._task.cancelled


class StreamSender(ResponseSender):
    """A decoupled model's sender. `send` waits while the reader is behind."""

    def __init__(self, stream: ResponseStream, pass_on: Callable[[object, bool], None]) -> None:
        super().__init__(stream.task, pass_on)
        self._stream = stream

    def mute(self) -> None:
        """Ignore all later sends, because `execute` has raised.

        The request may run again, and a thread that still has this sender must not add to that run.
        """
        self._pass_on = lambda _response, _final: None


class SingleSender(ResponseSender):
    """The sender of a model that is not decoupled, and so has one response to give."""

    def __init__(self, task: Task) -> None:
        self._reply = reply = SingleReply(task)
        super().__init__(task, reply.take)
        weakref.finalize(self, reply.fail, "it dropped a request without sending a response")


class SingleReply:
    """A `SingleSender`'s response, kept apart so that waiting does not keep the sender alive."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._responses: list[InferenceResponse] = []
        self._settled = threading.Event()

    @classmethod
    def of(cls, sender: ResponseSender | None) -> "SingleReply | None":
        return sender._reply if isinstance(sender, SingleSender) else None

    def take(self, response: InferenceResponse | None, _final: bool) -> None:
        if response is None:
            self.fail("it sent the final flag without a response")
        elif not self.put(_snapshot(response)):
            raise TritonModelException("only a decoupled model can send a second response")

    def put(self, response: InferenceResponse) -> bool:
        """Returns False if the request has had a response already."""
        self._responses.append(response)
        self._settled.set()
        return len(self._responses) == 1

    def fail(self, problem: str) -> None:
        self.put(InferenceResponse(error=problem))

    def wait(self) -> InferenceResponse:
        polls = 0
        while not self._settled.wait(_POLL_S):
            if self._task.cancelled:
                error = TritonError("the request was cancelled", TritonError.CANCELLED)
                return InferenceResponse(error=error)
            if (polls := polls + 1) % _POLLS_PER_COLLECTION == 0:
                gc.collect()
        return self._responses[0]


def _snapshot(response: InferenceResponse) -> InferenceResponse:
    """A copy of a response, with its tensors in main memory copied too.

    It is converted only after `execute` returns, and by then the model may have reused that memory.
    """
    if type(response) is not InferenceResponse:
        return response
    tensors = [t._detached() if type(t) is TritonTensor else t for t in response._tensors]
    return InferenceResponse(tensors, response._error, response._parameters)
