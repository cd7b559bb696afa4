"""Runs a backend inside the test's process, where a library need be imported only once."""

from batchline.core.normalize import Normalizer
from batchline.core.tensor import to_array
from batchline.workers.backends import load_backend
from batchline.workers.runners.executor import Executor
from batchline.workers.scheduling.task import Task
from batchline.workers.spec import InstanceSpec
from batchline.workers.supervisor.autoconfig import open_repository
from support.models import request_of


def backend_of(root, name="m"):
    config = open_repository(root, [name]).models[name]
    return load_backend(InstanceSpec(config, 1, root / name, name, "KIND_CPU"))


def run_batch(backend, *inputs):
    """For each dict of inputs, its outputs as lists, or its error."""
    tasks = []
    for request in map(request_of, inputs):
        fit = Normalizer(backend.config)(request)
        tasks.append(Task(backend.config, None, request, fit.inputs, fit.outputs, fit.rows))
    return [
        result.error or {name: to_array(t).tolist() for name, t in result.outputs.items()}
        for result in Executor(backend).run(tasks, 0.0)
    ]
