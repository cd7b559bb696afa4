"""Starts roles and clients, each on the old code or the new, and the models that they serve."""

import contextlib
import tempfile

from support.models import ensemble, model, native, step, tensor
from support.probe import INFO, probe
from support.processes import WAIT_AT_GATE, Role, clean_environment, run_cli

from .caller import Caller, RemoteCaller

OLD, NEW = AGES = "old", "new"
OTHER = {OLD: NEW, NEW: OLD}

_COUNT = f"""
for value in range(inputs["X"].item()):
    yield {{"Y": np.array([[value]], np.int32)}}
    exec({WAIT_AT_GATE!r}, globals(), {{"parameters": request.parameters}})
"""
_DIGITS = f"""
[request] = requests
exec({WAIT_AT_GATE!r}, globals(), {{"parameters": request.parameters}})
request.state["number"] = request.state.get("number", 0) * 10 + inputs["X"]
return {{"Y": request.state["number"]}}
"""


def models(suffix=""):
    """`count` streams the numbers below X, and `digits` appends X to its sequence's number."""
    double, count, digits = (name + suffix for name in ("double", "count", "digits"))
    inputs = ["X", tensor("TEXT", [1], "STRING", optional=True)]
    sequences = {"max_sequence_idle_microseconds": 120 * 10**6}
    return {
        double: probe(inputs=inputs, batchline={"max_attempts": 2}),
        count: (model(), native(_COUNT, "stream(self, inputs, request)")),
        digits: (model(max_batch_size=1, sequence_batching=sequences), native(_DIGITS)),
        f"twice{suffix}": chain(double, double),
    }


def chain(first, second):
    """An ensemble of two probes."""
    steps = step(first, "X", "M"), step(second, "M", {"Y": "Y", "INFO": "INFO"})
    return ensemble(*steps, outputs=["Y", INFO])


class MixedFleet(contextlib.ExitStack):
    """Owns the processes that it starts. At its end, none has logged a bug of Batchline's."""

    def __init__(self, release, directory):
        super().__init__()
        self._release, self.directory = release, directory
        self._roles = []
        # Where a killed role leaves its sockets.
        self._scratch = self.enter_context(tempfile.TemporaryDirectory())
        self.callback(self._end_roles)

    def start(self, age, *arguments):
        self._roles.append(Role(arguments, self.directory, env=self._env(age), forked=age == NEW))
        return self._roles[-1]

    def command(self, age, *arguments):
        done = run_cli(*arguments, cwd=self.directory, env=self._env(age))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def caller(self, age, url):
        caller = (
            Caller(url) if age == NEW else RemoteCaller(url, clean_environment(**self._env(age)))
        )
        self.callback(caller.close)
        return caller

    def _env(self, age):
        return {"TMPDIR": self._scratch} | (self._release.env if age == OLD else {})

    def _end_roles(self):
        for role in self._roles:
            role.kill()
            print(role.output)  # Shown if the test has failed.
        for role in self._roles:
            assert role.output.count("Traceback") <= role.output.count("ZeroDivisionError: ")
