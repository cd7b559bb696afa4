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
from support import PATIENCE_S, eventually
from support.models import calling, ensemble, model, native, step, write_repository
from support.processes import RedisServer, Role, free_port

from .features import make_features
from .pauses import Pauses

LEASE_S = 1.0
#: A role starts beside all the others, or under full load.
_START_PATIENCE_S = 2 * PATIENCE_S
#: So that a fault finds work in every hand.
_WORK = "time.sleep(0.002)\n"
_BATCHED = {"max_batch_size": 16, "dynamic_batching": {}}
# A large input has its one number at both ends.
_AFFINE = 'return {"Y": (inputs["X"][:, :1] + inputs["X"][:, -1:]) // 2 * 3 + 1}'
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
    "affine": (model(**_BATCHED), native(_WORK + _AFFINE)),
    "light": (model(), native(_AFFINE)),  # It has no batching, and so runs series.
    "count": (model(), native(_COUNT, "stream(self, inputs, request)")),
    "fold": (model(sequence_batching=_SEQUENCES), native(_WORK + _FOLD)),
    "calling": (model(**_BATCHED), calling("affine")),
    "twice": ensemble(step("affine", "X", "M"), step("affine", "M", "Y")),
    "lightly": ensemble(step("light", "X", "M"), step("affine", "M", "Y")),
    "counted": ensemble(step("count", "X", "M"), step("affine", "M", "Y")),
    "folded": ensemble(step("affine", "X", "M"), step("fold", "M", "Y")),
}
#: The log keeps every write, and has it before the reply goes out: the checker reads it.
_REDIS = ["--appendonly", "yes", "--appendfsync", "no", "--auto-aof-rewrite-percentage", "0"]
#: Checks that a run can take out, to show that the checker would notice. Each has its script, and
#: a condition in it that is made false.
GUARDS = {
    "ownership-check": ("commit.lua", "count < #entries"),
    "sequence-fence": (
        "lib/sequences.lua",
        "owned_us < math.max(started, now - START_MEMORY_MS * 1000)",
    ),
}


class Fleet:
    """`without` names some of the `GUARDS`. Threads pause only if there is a `pause_seed`.

    `features` names modules of features/. By default it has them all.
    """

    def __init__(self, directory, *, without=(), pause_seed=None, features=None):
        self.directory, self._scratch = directory, private_directory()
        (site := directory / "site").mkdir()
        self.features = make_features(directory, features)
        self._env, models = {"TMPDIR": str(self._scratch)}, dict(MODELS)
        for feature in self.features:
            self._env |= feature.env()
            models |= feature.models
        #: Whether the roles run with code of their own, and so cannot share a template.
        self._is_altered = bool(without) or pause_seed is not None
        if self._is_altered:
            self._env["PYTHONPATH"] = str(site)
        if without:
            _copy_package(site, without)
        self.pauses = None if pause_seed is None else Pauses(site, pause_seed)
        self.redis = RedisServer(directory, *_REDIS)
        self.http_port, self.grpc_port = free_port(), free_port()
        repository = write_repository(directory / "models", models)
        self._arguments = {
            "worker": [repository, "--lease", LEASE_S],
            "coordinator": ["--lease", LEASE_S],
            "gateway": ["--http-port", self.http_port, "--grpc-port", self.grpc_port],
        }
        self._rolls = Counter()
        #: The places in `_roles` where a replacement is not ready yet.
        self.starting = set()
        kinds = ["worker", "worker", "coordinator", "coordinator", "gateway"]
        self._roles = [(kind, self._start(kind)) for kind in kinds]

    def __enter__(self):
        try:
            for _, role in self._roles:
                role.ready(_START_PATIENCE_S)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for _, role in self._roles:
            role.kill()
        self.redis.process.send_signal(signal.SIGCONT)
        self.redis.stop()
        for feature in self.features:
            feature.close()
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
            for log in self.directory.glob("*.log")
            if "Traceback" in log.read_text()
        ]
        found += [each for feature in self.features for each in feature.complaints(self)]
        found += self.pauses.complaints() if self.pauses else []
        redis = self.redis.connection

        def left_over():
            queues = [key for key in redis.scan_iter("*:queue*", _type="stream") if redis.xlen(key)]
            ends = ("load", "parked", "settled")
            return queues + [key for end in ends for key in redis.keys(f"*:{end}")]

        with contextlib.suppress(AssertionError):
            eventually(lambda: not left_over())
        return found + [f"{key} is left over" for key in left_over()]

    def inflict(self, fault, random):
        """Returns once whatever it hit is serving again."""
        action, _, kind = fault.partition(" ")
        if action == "pause":
            self._pause(kind.removesuffix(" threads").split(" and "), random)
            return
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
            self.starting.add(at)
            self._roles[at] = (kind, self._start(kind))
            self._roles[at][1].ready(_START_PATIENCE_S)
            self.starting.remove(at)

    def _start(self, kind):
        flags = ["--redis", self.redis.url, "--drain-timeout", 10]
        flags += [flag for feature in self.features for flag in feature.flags(kind)]
        env = self._env | (self.pauses.env(kind) if self.pauses else {})
        arguments = [kind, *self._arguments[kind], *flags]
        return Role(arguments, self.directory, env=env, forked=not self._is_altered)

    def _pause(self, threads, random):
        """In one role of each kind, and in that worker's instances."""
        roles = [
            random.choice([r for k, r in self._roles if k == kind]) for kind in self._arguments
        ]
        pids = [process.pid for role in roles for process in role.family()]
        self.pauses.order(pids, threads, (1.5 * LEASE_S, 2.5 * LEASE_S))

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
    *(f"pause {kinds} threads" for kinds in ("main", "lease", "main and lease", "other")),
]


def _copy_package(root, without):
    """With its compiled files, and without these guards."""
    source = Path(importlib.import_module("batchline.broker").__file__).parents[1]
    shutil.copytree(source / "batchline", root / "batchline")
    for folder in source.iterdir():
        if (folder / "__init__.py").exists() and folder.name != "batchline":
            shutil.copytree(folder, root / "batchline" / folder.name)
    for guard in without:
        name, condition = GUARDS[guard]
        script = root / "batchline/broker/scripts" / name
        text = script.read_text()
        assert condition in text, f"{name} no longer has {condition}"
        script.write_text(text.replace(condition, f"{condition} and false"))
