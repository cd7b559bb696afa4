"""Responses whose outputs stay in their consumer's memory, from a model and from an ensemble.

A caller sends such a request again if that memory has gone, so Redis's log can have two answers for
one call. The answers are judged here instead.
"""

import numpy as np

from support.models import ensemble, model, native, step

from . import Feature

_RAMP = np.arange(2**14, dtype=np.int32)
_WIDEN = 'return {"Y": inputs["X"][:, :1] + np.arange(2**14, dtype=np.int32) + 1}'


class LargeOutputs(Feature):
    models = {  # noqa: RUF012
        "widen": (model(dynamic_batching={}), native(f"time.sleep(0.002)\n{_WIDEN}")),
        "widened": ensemble(step("widen", "X", "M"), step("widen", "M", "Y")),
    }
    callers = 3

    async def call(self, traffic):
        name, added = traffic.random.choice([("widen", 1), ("widened", 2)])
        x = traffic.random.randrange(10**6)
        response = await traffic.client.infer(name, {"X": [[x]]})
        assert np.array_equal(response["Y"], [_RAMP + x + added])
