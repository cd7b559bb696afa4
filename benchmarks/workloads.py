"""What callers send, the answers that they must get, and the closed loop that times them."""

import asyncio
import functools
import itertools
import math
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from models.embedder import Embedder
from repositories import MANY, embed_files

#: Takes a model's name, its one input, and any number to make an id, a deadline and a parameter
#: of. Gives the model's output, or a stream's outputs stacked.
Call = Callable[[str, np.ndarray, int | None], Awaitable[np.ndarray]]
Pairs = Sequence[tuple[np.ndarray, np.ndarray]]

_WARM_UP_SHARE = 0.3


@dataclass(frozen=True)
class Workload:
    model: str
    #: For a caller's number, its inputs with their right answers.
    pairs: Callable[[int], Pairs]
    #: How far an answer may be off. With 0 it must be the same bytes.
    tolerance: float = 0.0
    responses: int = 1
    #: Whether each request has an id, a deadline and a parameter of its own.
    numbered: bool = False
    #: The names of the model's copies, if callers spread over several.
    copies: Sequence[str] = ()

    @property
    def models(self) -> Sequence[str]:
        return self.copies or [self.model]

    def check(self, y: np.ndarray, expected: np.ndarray) -> None:
        if y.tobytes() != expected.tobytes() and not (
            self.tolerance and abs(y.ravel() - expected.ravel()).max() < self.tolerance
        ):
            raise AssertionError(f"{self.model} answered {y} and not {expected}")


class Measurement(NamedTuple):
    per_second: float
    median_ms: float = math.nan
    #: All that were answered, those of the warm-up too.
    requests: int = 0


async def measure(call: Call, workload: Workload, concurrency: int, seconds: float) -> Measurement:
    """Each caller has inputs of its own, and every answer is checked."""
    work = list(map(workload.pairs, range(concurrency)))
    start = time.perf_counter() + _WARM_UP_SHARE * seconds
    end = start + seconds
    numbers = itertools.count(1) if workload.numbered else itertools.repeat(None)
    latencies, done, requests = [], 0.0, 0

    async def caller(pairs: Pairs) -> None:
        nonlocal done, requests
        for x, expected in itertools.cycle(pairs):
            if (sent := time.perf_counter()) >= end:
                return
            y = await call(workload.model, x, next(numbers))
            answered = time.perf_counter()
            workload.check(y, expected)
            requests += 1
            if answered > start:
                latencies.append(answered - sent)
                # One that straddles an end counts in part, or slow batches would round the rate.
                done += (min(answered, end) - max(sent, start)) / (answered - sent)

    await asyncio.gather(*map(caller, work))
    median_ms = statistics.median(latencies) * 1000
    return Measurement(done * workload.responses / seconds, median_ms, requests)


async def sorted_loop(*_ignored: object) -> Measurement:
    """`embed` with no server: all the sentences at once, sorted into eights."""
    embed, texts = embedder(), sentences()
    started = time.perf_counter()
    embed(texts, 8)
    return Measurement(len(texts) / (time.perf_counter() - started), requests=len(texts))


async def output_of(*command: str) -> str:
    return await asyncio.to_thread(subprocess.check_output, command, text=True)


def adding(model: str, added: int, rows: int = 1) -> Workload:
    pairs = functools.cache(lambda seed: [(x, x + added) for x in _vectors(seed, rows)])
    return Workload(model, pairs)


def _vectors(seed: int, rows: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 10**6, (64, rows, 16)).astype(np.float32)


@functools.cache
def _of_two_shapes(seed: int) -> Pairs:
    """`[1, 16]` or `[2, 16]`, by the toss of a coin."""
    rows = np.random.default_rng(seed).integers(1, 3, 32)
    inputs = [x[:count] for x, count in zip(_vectors(seed).reshape(32, 2, 16), rows, strict=True)]
    return [(x, x + 3) for x in inputs]


@functools.cache
def _of_uneven_rows(seed: int) -> Pairs:
    inputs = [_vectors(seed, rows)[0] for rows in (1, 1, 2, 3, 4, 5, 8, 16)]
    return [(x, x + 1) for x in inputs]


@functools.cache
def _of_any_length(seed: int) -> Pairs:
    random = np.random.default_rng(seed)
    inputs = [random.random((1, length), np.float32) for length in random.integers(8, 128, 64)]
    return [(x, x + 1) for x in inputs]


@functools.cache
def _wide_vectors(seed: int) -> Pairs:
    vectors = np.random.default_rng(seed).integers(0, 10**6, (4, 1, 4096)).astype(np.float32)
    return [(x, x + 3) for x in vectors]


@functools.cache
def _images(seed: int) -> Pairs:
    images = np.random.default_rng(seed).random((2, 1, 3, 224, 224), np.float32)
    return [(x, (x * 2 * 0.25).mean(axis=(2, 3))) for x in images]


@functools.cache
def _doubled_images(seed: int) -> Pairs:
    return [(x, x * 2) for x, _ in _images(seed)]


@functools.cache
def _counts(responses: int, seed: int) -> Pairs:
    return [(x, np.stack([x + n for n in range(responses)])) for x in _vectors(seed)[:4]]


@functools.cache
def sentences() -> list[str]:
    """512 of 5 to 120 tokens, with a median of 17. Each word is one token, and the ends are two."""
    random = np.random.default_rng(0)
    words = ["the", "cat", "dog", "sun", "house", "water", "runs", "green", "over", "music", "old"]
    lengths = np.clip(random.lognormal(np.log(17), 0.8, 512).round().astype(int), 5, 120)
    return [" ".join(random.choice(words, length - 2)) for length in lengths]


@functools.cache
def embedder() -> Embedder:
    return Embedder(embed_files())


@functools.cache
def _embeddings() -> Pairs:
    texts = [np.array([[text.encode()]], object) for text in sentences()]
    return list(zip(texts, embedder()(sentences(), 8), strict=True))


def _texts(seed: int) -> Pairs:
    return _embeddings()[seed * 16 :] + _embeddings()[: seed * 16]


WORKLOADS = {
    "tiny": adding("tiny", 1),
    "unbatched": adding("unbatched", 1),
    "full": adding("tiny", 1, rows=32),
    "full-chain": adding("chain", 3, rows=32),
    "busy": adding("busy", 1),
    "varied": Workload("varied", _of_any_length),
    "uneven": Workload("tiny", _of_uneven_rows),
    "many": replace(adding("many", 1), copies=MANY),
    "sequence": adding("sequence", 1),
    "sequence-chain": adding("sequence_chain", 3),
    "slow": adding("slow", 1),
    "slow-sequence": adding("slow_sequence", 1),
    "calling": adding("calling", 1),
    "chain": adding("chain", 3),
    "mixed": Workload("chain", _of_two_shapes, numbered=True),
    "wide": Workload("wide", _wide_vectors),
    "image": Workload("image", _images, tolerance=1e-5),
    "filter": Workload("double", _doubled_images),
    "stream": Workload("stream", functools.partial(_counts, 100), responses=100),
    "engine": Workload("engine", functools.partial(_counts, 10), responses=10),
    "embed": Workload("embed", _texts, tolerance=1e-4),
    "generate": Workload("generate", lambda _: ()),  # generation.py has its prompts.
}
