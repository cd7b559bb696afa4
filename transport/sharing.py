"""A process's own arenas and those of its neighbours, and references to them on a link."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec.msgpack import Ext

from ..core import wire
from ..core.datatypes import BYTES
from ..core.errors import ConfigError
from ..core.stored import StoredData
from ..core.tensor import LARGE_BYTES, Tensor, TensorLost, with_data
from . import messages
from .arena import Arena, ArenaAddress, Claim, Reference, Region, Slab
from .messages import Loan

log = logging.getLogger(__name__)

ARENA_VARIABLE = "BATCHLINE_SHARED_MEMORY_MB"

_ARENA_MB = 1024
#: How often `Memory.tidy` shrinks this process's arenas, and closes those of dead processes.
_TIDY_S = 4.0
#: The most callers whose arenas `Memory.borrow` keeps open, at two file descriptors each. Further
#: callers' tensors go as bytes.
_MAX_LENDERS = 128

_decode_reference = msgspec.msgpack.Decoder(tuple[ArenaAddress, int, int, int, int]).decode


def configured_bytes(variable: str, default_mb: int) -> int:
    text = os.environ.get(variable, str(default_mb))
    if not (text.isascii() and text.isdecimal() and len(text) < 8):
        raise ConfigError(f"${variable} must be a whole number of megabytes, not {text!r}")
    return int(text) * 2**20


def memory_domain() -> str:
    """Equal in processes that can open each other's arenas, and empty in one that shares none."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        domain = f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.geteuid()}"
    except OSError:
        return ""
    return domain if configured_bytes(ARENA_VARIABLE, _ARENA_MB) else ""


def referring(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as they go through Redis, with each reference in place of the bytes."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(data := cast(object, tensor.data), Reference):
            lent = wire.Lent(encode_reference(data), data.size)
            found[name] = with_data(tensor, cast(bytes, lent))
    return found


def encode_reference(reference: Reference) -> bytes:
    """A reference as it goes through Redis. `Memory.borrow` decodes it."""
    return wire.pack(reference.fields())


class Memory:
    """Owns this process's arenas, and keeps its neighbours' open.

    `gpu` names the GPU on which this process can keep tensors, and `reaches` those on which it can
    read them, which it does through `attach`.
    """

    def __init__(
        self,
        gpu: str = "",
        reaches: Sequence[str] = (),
        attach: Callable[[bytes], Slab] | None = None,
    ) -> None:
        self.gpu, self.reaches, self._attach = gpu, reaches, attach
        self._own: list[Arena] = []
        #: Every arena that is open here, by name, this process's own included.
        self._regions: dict[str, Region] = {}
        #: The names of the arenas that `borrow` has read from.
        self._lenders: set[str] = set()
        self._tidy_due_s = -math.inf
        #: None if this process shares nothing.
        self.arena = self.add_arena(configured_bytes(ARENA_VARIABLE, _ARENA_MB))

    def add_arena(self, size: int, slab: Slab | None = None) -> Arena | None:
        if not size or sys.platform != "linux":
            return None
        try:
            arena = Arena(size, slab)
        except (OSError, AttributeError) as error:  # glibc has memfd_create from 2.27.
            log.warning("large tensors will be copied, for lack of shared memory: %s", error)
            return None
        self._own.append(arena)
        self._regions[arena.address.name] = arena
        return arena

    def share(self, tensor: Tensor) -> Tensor:
        """As `keep`, for a tensor that goes over a link. A link is cheaper than Redis, so only a
        larger tensor is worth a reference, and its readers take no reference for BYTES.
        """
        is_worth_it = len(tensor.data) >= LARGE_BYTES and tensor.datatype != BYTES
        return self.keep(tensor) if is_worth_it else tensor

    def keep(self, tensor: Tensor) -> Tensor:
        """The same tensor, in the arena if it is large and there is room."""
        if self.arena is None or len(tensor.data) < wire.LENT_BYTES:
            return tensor
        if isinstance(cast(object, tensor.data), Reference | StoredData):
            return tensor
        reference = self.arena.put(tensor.data)
        return tensor if reference is None else with_data(tensor, reference)

    def open(self, address: Sequence[Any] | None) -> Region | None:
        if address is None or self.arena is None:
            return None
        region = self._regions.get(address[0]) or Region.open(ArenaAddress(*address), self._attach)
        if region is not None:
            self._regions[address[0]] = region
        return region

    def borrow(self, encoded: bytes) -> Reference | None:
        """Decode a reference that came through Redis, or return None if it cannot be read here.
        Its bounds are checked, since any Redis client may have written it.
        """
        try:
            address, start, generation, offset, size = _decode_reference(encoded)
        except msgspec.DecodeError:
            return None
        is_one_too_many = address.name not in self._regions and len(self._lenders) >= _MAX_LENDERS
        if is_one_too_many or generation < 1:
            return None
        if (region := self.open(address)) is None or not region.contains(start, offset, size):
            return None
        self._lenders.add(address.name)
        return Reference(region, start, generation, offset, size)

    def tidy(self) -> None:
        """Call often. Frees blocks, and now and then lets go of memory that is no longer needed."""
        for arena in self._own:
            arena.collect()
        if (now_s := time.monotonic()) >= self._tidy_due_s:
            self._tidy_due_s = now_s + _TIDY_S
            for arena in self._own:
                arena.shrink()
            for name, region in list(self._regions.items()):
                if not region.owner.is_valid():
                    del self._regions[name]  # A reference that needs the region keeps it open.
                    self._lenders.discard(name)


class Codec:
    """Encodes and decodes the messages of one link."""

    def __init__(self, memory: Memory, claim_for: Callable[[Loan], Claim] | None = None) -> None:
        """Blocks are lent one way, from an instance to a coordinator. Only the coordinator passes
        `claim_for`, which makes the `Claim` that returns a block once nothing refers to it.
        """
        self._memory, self._claim_for = memory, claim_for
        self._is_lender = claim_for is None
        #: Whether the other end can open this one's arenas. If not, it gets the bytes.
        self.shares = False
        #: At an instance, the blocks that the coordinator refers to, until it releases each.
        self.lent_blocks: dict[Loan, Reference] = {}
        self.encode = messages.encoder(self._encode_value)
        self.decode = messages.decoder(self._decode_extension)

    def _encode_value(self, value: object) -> object:
        """Encode what MessagePack has no type for. A `Reference` stays one if the other end can
        open the arena, and otherwise becomes its bytes.
        """
        if not isinstance(value, Reference):
            return wire.plain(value)
        fields = value.fields()
        address = fields[0]
        if not self.shares:
            try:
                return value.read()
            except TensorLost:
                fields = (None, *fields[1:])  # With no address, its reader will report the loss.
        elif self._is_lender and address:
            self.lent_blocks[address.name, value.generation] = value
        return Ext(wire.REFERENCE, wire.pack(fields))

    def _decode_extension(self, code: int, payload: memoryview) -> Reference | StoredData:
        if code == wire.STORED:
            return wire.decode_stored(payload)
        address, start, generation, offset, size = wire.unpack(payload)
        claim = self._claim_for((address[0], generation)) if self._claim_for and address else None
        return Reference(self._memory.open(address), start, generation, offset, size, claim)
