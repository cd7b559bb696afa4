"""A Redis, two workers, two coordinators and a gateway, and the ways to hurt them."""

import contextlib
import importlib
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import psutil

from batchline.processes.scratch import private_directory
from support import eventually
from support.models import calling, ensemble, model, native, step, write_repository
from support.processes import RedisServer, Role, free_port

LEASE_S = 1.0
#: So that a fault finds work in every hand.
_WORK = "time.sleep(0.002)\n"
_BATCHED = {"max_batch_size": 16, "dynamic_batching": {}}
_COUNT = """
first, how_many = inputs["X"][0].tolist()
for value in range(first, first + how_many):
    time.sleep(0.0005)
    yield {"Y": np.array([[value]], np.int32)}
"""
_FOLD = """
for request in requests:
    value = request.state.get("total", 0) * 31 + int(inputs["X"][request.rows][0, 0])
    request.state["total"] = value % 1_000_003
return [{"Y": np.array([[request.state["total"]]], np.int32)} for request in requests]
"""
_SEQUENCES = {
    "oldest": {"max_candidate_sequences": 32},
    "max_sequence_idle_microseconds": 60 * 10**6,
}
MODELS = {
    "affine": (model(**_BATCHED), native(_WORK + 'return {"Y": inputs["X"] * 3 + 1}')),
    "count": (model(), native(_COUNT, "stream(self, inputs, request)")),
    "fold": (model(sequence_batching=_SEQUENCES), native(_WORK + _FOLD)),
    "calling": (model(**_BATCHED), calling("affine")),
    "twice": ensemble(step("affine", "X", "M"), step("affine", "M", "Y")),
    "counted": ensemble(step("count", "X", "M"), step("affine", "M", "Y")),
    "folded": ensemble(step("affine", "X", "M"), step("fold", "M", "Y")),
}
#: The log keeps every write, and has it before the reply goes out: the checker reads it.
_REDIS = ["--appendonly", "yes", "--appendfsync", "no", "--auto-aof-rewrite-percentage", "0"]
_OWNERSHIP_CHECK = "redis.call('XACK', queue, GROUP, entry) == 0"


class Fleet:
    def __init__(self, directory, *, checks_ownership=True):
        self._directory, self._scratch = directory, private_directory()
        self._env = {"TMPDIR": str(self._scratch)}
        if not checks_ownership:
            self._env["PYTHONPATH"] = str(_without_ownership_check(directory / "patched"))
        self.redis = RedisServer(directory, *_REDIS)
        self.http_port = free_port()
        repository = write_repository(directory / "models", MODELS)
        self._arguments = {
            "worker": [repository],
            "coordinator": [],
            "gateway": ["--http-port", self.http_port],
        }
        self._rolls = Counter()
        kinds = ["worker", "worker", "coordinator", "coordinator", "gateway"]
        self._roles = [(kind, self._start(kind)) for kind in kinds]

    def __enter__(self):
        try:
            for _, role in self._roles:
                role.ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for _, role in self._roles:
            role.kill()
        self.redis.process.send_signal(signal.SIGCONT)
        self.redis.stop()
        shutil.rmtree(self._scratch)

    def complaints(self):
        """Once traffic has ended: roles that died unasked or logged a bug, and work left over."""
        found = [
            f"the {kind} has exited"
            for kind, role in self._roles
            if role.process.poll() is not None
        ]
        found += [
            f"{log} has a traceback"
            for log in self._directory.glob("*.log")
            if "Traceback" in log.read_text()
        ]
        redis = self.redis.connection

        def left_over():
            queues = [key for key in redis.scan_iter("*:queue*", _type="stream") if redis.xlen(key)]
            return queues + redis.keys("*:load") + redis.keys("*:parked")

        with contextlib.suppress(AssertionError):
            eventually(lambda: not left_over())
        return found + [f"{key} is left over" for key in left_over()]

    def inflict(self, fault, random):
        """Returns once whatever it hit is serving again."""
        action, _, kind = fault.partition(" ")
        if kind == "redis":
            getattr(self, f"_{action}_redis")()
            return
        owner = "worker" if kind == "instance" else kind
        places = [n for n, (k, _) in enumerate(self._roles) if k == owner]
        self._rolls[owner] += action == "roll"
        at = places[self._rolls[owner] % len(places)] if action == "roll" else random.choice(places)
        role = self._roles[at][1]
        if kind == "instance":
            with contextlib.suppress(psutil.NoSuchProcess):
                victim = random.choice(role.family()[1:])
                victim.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
            time.sleep(0 if action == "kill" else LEASE_S)
        elif action == "stall":
            role.signal_all(signal.SIGSTOP)
            time.sleep(2.5 * LEASE_S)
            role.signal_all(signal.SIGCONT)
        else:
            if action == "kill":
                role.kill()
            else:
                assert role.stop() == 0, role.output
            self._roles[at] = (kind, self._start(kind))
            self._roles[at][1].ready()

    def _start(self, kind):
        flags = ["--redis", self.redis.url, "--lease", LEASE_S, "--drain-timeout", 10]
        return Role([kind, *self._arguments[kind], *flags], self._directory, env=self._env)

    def _kill_redis(self):
        self.redis.process.kill()
        self.redis.process.wait()
        assert self.redis.start()

    def _stall_redis(self):
        self.redis.process.send_signal(signal.SIGSTOP)
        time.sleep(2.5 * LEASE_S)
        self.redis.process.send_signal(signal.SIGCONT)

    def _unscript_redis(self):
        self.redis.connection.script_flush()

    def _disconnect_redis(self):
        self.redis.connection.client_kill_filter(_type="normal")


FAULTS = [
    *(
        f"{action} {kind}"
        for action in ("kill", "stall")
        for kind in ("instance", "worker", "coordinator")
    ),
    *(f"roll {kind}" for kind in ("worker", "coordinator", "gateway")),
    "kill gateway",
    *(f"{action} redis" for action in ("kill", "stall", "unscript", "disconnect")),
]


def _without_ownership_check(root):
    """A copy of the package that publishes a response whether or not it still owns the request."""
    source = Path(importlib.import_module("batchline.broker").__file__).parents[1]
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source / "batchline", root / "batchline", ignore=skip)
    for folder in source.iterdir():
        if (folder / "__init__.py").exists() and folder.name != "batchline":
            shutil.copytree(folder, root / "batchline" / folder.name, ignore=skip)
    script = root / "batchline/broker/scripts/commit.lua"
    text = script.read_text()
    assert _OWNERSHIP_CHECK in text
    script.write_text(text.replace(_OWNERSHIP_CHECK, _OWNERSHIP_CHECK.replace("== 0", "< 0")))
    return root
