"""Traffic that needs models, flags or checks of its own. Each is a module here, with a class."""

import importlib

#: Each is `module.Class`.
FEATURES = [
    "batches.Batches",
    "job_sets.JobSets",
    "large_outputs.LargeOutputs",
    "payloads.Payloads",
    "stepping.Stepping",
]


class Feature:
    """Lives as long as its fleet, which may have several runs."""

    #: For the fleet's repository, as `write_repository` takes them.
    models = {}  # noqa: RUF012
    #: How many callers repeat `call` at once.
    callers = 2

    def __init__(self, directory):
        """Called before any role starts."""

    def flags(self, role):
        """For a `worker`, a `coordinator` or a `gateway`."""
        return []

    def env(self):
        """For every role."""
        return {}

    async def call(self, traffic):
        """Send something, and wait for its end. An exception here is reported as a complaint.

        `traffic` has `client`, `http`, `gateway_url` and `random`. A call that is made with its
        `new` and awaited with its `note` is judged by the checker, against `Call.expected`.
        """
        raise NotImplementedError

    def complaints(self, fleet):
        """Once a run's traffic has ended: what went wrong, in words."""
        return []

    def summary(self):
        """A line for the report of `make chaos`, if there is anything to say."""

    def close(self):
        pass


def make_features(directory, only=None):
    """`only` names some of the modules."""
    names = (name.split(".") for name in FEATURES)
    return [
        getattr(importlib.import_module(f"{__name__}.{module}"), kind)(directory)
        for module, kind in names
        if only is None or module in only
    ]
