"""What `make bench` compares, and the ratio that each comparison should reach."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import clients
import generation
import h2load
import jobs
import wrk
from servers import BATCHLINE, MOSEC, ONE_STREAM, RELEASE, TRITON, TWO_INSTANCES, Server
from workloads import Measurement, Workload, sorted_loop

#: Loads a server with a workload, from a number of callers, for some seconds.
Load = Callable[[Server, Workload, int, float], Awaitable[Measurement]]


class Side(NamedTuple):
    label: str
    #: Which server it needs, if any.
    server: str | None
    load: Load
    #: Whether the load runs in a process of its own, with its server's release of the client.
    apart: bool = False
    #: False for a caller that acts as if it were on another host.
    shares_memory: bool = True


class Row(NamedTuple):
    name: str
    workload: str
    #: 0 for a load that does not wait for each answer.
    callers: int
    #: The goal for our speed as a multiple of the peer's.
    reach: float | None
    ours: Side
    peer: Side
    mosec: Side | None = None

    @property
    def sides(self) -> list[Side]:
        return [side for side in (self.ours, self.peer, self.mosec) if side]


def _both(load: Load) -> tuple[Side, Side]:
    return Side(BATCHLINE, BATCHLINE, load), Side(TRITON, TRITON, load)


_OURS = Side(BATCHLINE, BATCHLINE, partial(clients.load, clients.over_redis))
_GRPC = _GATEWAY, _TRITON = _both(partial(clients.load, clients.over_grpc))
_IN_SEQUENCES = _both(partial(clients.load, clients.in_sequences))
_MOSEC = Side(MOSEC, MOSEC, partial(clients.load, clients.over_bare_http))
_MOSEC_BY_WRK = Side(MOSEC, MOSEC, wrk.bare)
_OWN_CLIENTS = _OURS, _TRITON, _MOSEC

_REMOTE = _OURS._replace(
    label="Batchline, caller sharing no memory", apart=True, shares_memory=False
)
_TRITON_SHM = Side("Triton, shared memory", TRITON, partial(clients.load, clients.over_system_shm))
_TRITON_SORTING = Side("Triton, sorting by hand", TRITON, partial(clients.load, clients.sorting))
_TWO_INSTANCES = Side(TWO_INSTANCES, TWO_INSTANCES, _OURS.load)
_LOOP = Side("a sorted loop, no server", None, sorted_loop)
_STEPPING, _TURNS = (Side(server, server, generation.served) for server in (BATCHLINE, ONE_STREAM))
_PADDED_LOOP = Side("a batched loop, no server", None, generation.by_hand)
_JOBS = [Side(server, server, jobs.load, apart=True) for server in (BATCHLINE, RELEASE)]
_OWN_RELEASES = [Side(server, server, _OURS.load, apart=True) for server in (BATCHLINE, RELEASE)]

ROWS = [
    Row("tiny", "tiny", 64, 4, *_OWN_CLIENTS),
    Row("chain", "chain", 64, 3, *_OWN_CLIENTS),
    Row("mixed", "mixed", 64, 2, _OURS, _TRITON),
    Row("wide", "wide", 64, None, _OURS, _TRITON),
    Row("tiny-alone", "tiny", 1, 1.3, *_OWN_CLIENTS),
    Row("chain-alone", "chain", 1, 1.1, *_OWN_CLIENTS),
    Row("chain-jobs", "chain", 0, 2, *_JOBS),
    Row("image", "image", 8, 1.3, *_OWN_CLIENTS),
    Row("image-shm", "image", 8, None, _OURS, _TRITON_SHM),
    Row("image-remote", "image", 8, None, _REMOTE, _TRITON),
    Row("filter", "filter", 8, None, _OURS, _TRITON),
    Row("filter-remote", "filter", 8, None, _REMOTE, _TRITON),
    Row("stream", "stream", 8, 6, *_OWN_CLIENTS),
    Row("stream-release", "stream", 8, 1, *_OWN_RELEASES),
    Row("embed", "embed", 32, 0.85, _OURS, _LOOP),
    Row("embed-instances", "embed", 32, None, _TWO_INSTANCES, _LOOP),
    Row("embed-triton", "embed", 32, None, *_OWN_CLIENTS),
    Row("embed-triton-sorting", "embed", 32, None, _OURS, _TRITON_SORTING),
    Row("generate", "generate", 16, 3, _STEPPING, _TURNS),
    Row("generate-loop", "generate", 16, 0.85, _STEPPING, _PADDED_LOOP),
    Row("tiny-grpc", "tiny", 64, 1, *_GRPC),
    Row("tiny-grpc-h2load", "tiny", 64, 1, *_both(h2load.on_one_connection)),
    Row("tiny-grpc-h2load-connections", "tiny", 64, 1, *_both(h2load.on_a_connection_each)),
    Row("tiny-http-binary", "tiny", 64, 1, *_both(wrk.binary), _MOSEC_BY_WRK),
    Row("tiny-http-json", "tiny", 64, 1, *_both(wrk.as_json), _MOSEC_BY_WRK),
    Row("tiny-http-requests", "tiny", 64, 1, *_both(wrk.like_requests)),
    Row("tiny-http-distinct", "tiny", 64, 1, *_both(wrk.distinct)),
    Row("tiny-http-proxied", "tiny", 64, None, *_both(wrk.through_a_proxy)),
    Row("uneven-http", "uneven", 64, None, *_both(wrk.at_random)),
    Row("many-http", "many", 64, None, *_both(wrk.at_random)),
    Row("unbatched-grpc", "unbatched", 64, None, *_GRPC),
    Row("full-grpc", "full", 32, None, *_GRPC),
    Row("full-chain-grpc", "full-chain", 32, None, *_GRPC),
    Row("busy-grpc", "busy", 16, None, *_GRPC),
    Row("varied-grpc", "varied", 32, None, *_GRPC),
    Row("slow-grpc", "slow", 16, None, *_GRPC),
    Row("engine-grpc", "engine", 128, None, *_GRPC),
    Row("sequence-grpc", "sequence", 32, None, *_IN_SEQUENCES),
    Row("sequence-chain-grpc", "sequence-chain", 32, None, *_IN_SEQUENCES),
    Row("slow-sequence-grpc", "slow-sequence", 16, None, *_IN_SEQUENCES),
    Row("calling-grpc", "calling", 32, None, *_GRPC),
    Row("chain-grpc", "chain", 64, 1.2, *_GRPC),
    Row("chain-http-json", "chain", 64, 1.2, *_both(wrk.as_json), _MOSEC_BY_WRK),
    Row("mixed-grpc", "mixed", 64, None, *_GRPC),
    Row("wide-grpc", "wide", 64, None, *_GRPC),
    Row("image-grpc", "image", 8, 0.8, *_GRPC),
    Row("filter-grpc", "filter", 8, None, *_GRPC),
    Row("tiny-grpc-few", "tiny", 8, None, *_GRPC),
    Row("tiny-grpc-h2load-few", "tiny", 8, None, *_both(h2load.on_one_connection)),
    Row("tiny-http-few", "tiny", 8, None, *_both(wrk.as_json), _MOSEC_BY_WRK),
    Row("tiny-grpc-alone", "tiny", 1, 0.7, *_GRPC),
    Row("tiny-http-alone", "tiny", 1, 0.7, *_both(wrk.as_json), _MOSEC_BY_WRK),
]
