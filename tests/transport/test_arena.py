import json
import os
import resource
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline.core.errors import ConfigError
from batchline.core.tensor import TensorLost
from batchline.transport.arena import GRANULE, Arena, ArenaAddress, Reference, Region
from batchline.transport.sharing import ARENA_VARIABLE, Memory
from support import says


def as_seen_by_another(reference):
    address, *fields = reference.fields()
    return Reference(Region.open(address), *fields)


def backed_bytes(arena):
    return os.fstat(arena.address.descriptor).st_blocks * 512


@given(st.lists(st.tuples(st.integers(1, 5 * GRANULE), st.integers(0, 9)), max_size=40))
def test_blocks_never_overlap_and_all_room_comes_back(moves):
    arena, held = Arena(16 * GRANULE), {}
    for number, (size, place) in enumerate(moves):
        data = bytes([number]) * size
        held[place] = arena.put(data), data
        assert all(bytes(r) == data for r, data in held.values() if r is not None)
    held.clear()
    assert arena.reserve(16 * GRANULE) is not None


def test_a_block_is_kept_until_its_last_slice_has_gone():
    arena = Arena(GRANULE)
    part = arena.put(b"abcdef")[2:5][1:]
    assert arena.put(b"x") is None
    assert bytes(part) == b"de"
    del part
    assert arena.put(b"x") is not None


def test_recycled_bytes_are_never_taken_for_the_tensor():
    arena = Arena(4 * GRANULE)
    first, second = arena.put(b"1"), arena.put(b"2")
    stale = list(map(as_seen_by_another, (first, second)))
    assert list(map(bytes, stale)) == [b"1", b"2"]
    del first, second
    covering = arena.put(b"3" * 2 * GRANULE)
    assert covering.offset == 0
    for reference in stale:
        with pytest.raises(TensorLost):
            reference.read()


def test_a_block_that_is_recycled_in_the_middle_of_a_copy_is_lost(monkeypatch):
    arena = Arena(GRANULE)
    owned = [arena.put(b"old")]
    reference, copy = as_seen_by_another(owned[0]), Region.read_into

    def stalled(*arguments):
        owned.clear()
        owned.append(arena.put(b"new"))
        copy(*arguments)

    monkeypatch.setattr(Region, "read_into", stalled)
    with pytest.raises(TensorLost):
        reference.read()


def test_only_the_arena_that_was_meant_is_opened():
    arena, other = Arena(GRANULE), Arena(GRANULE)
    name, pid, _ = arena.address
    for descriptor in (other.address.descriptor, 0, 99_999):
        assert Region.open(ArenaAddress(name, pid, descriptor)) is None


def test_memory_is_taken_as_needed_and_given_back_once_idle():
    arena = Arena(1024 * GRANULE)
    empty, kept = backed_bytes(arena), arena.put(b"kept")
    arena.put(bytes(100 * GRANULE))
    arena.collect()
    arena.shrink()
    assert backed_bytes(arena) >= empty + 101 * GRANULE
    arena.shrink()
    assert backed_bytes(arena) < empty + 50 * GRANULE
    assert bytes(kept) == b"kept"
    assert bytes(arena.put(b"7" * 3 * GRANULE)) == b"7" * 3 * GRANULE


def test_memory_that_the_kernel_refuses_is_no_room_and_no_crash(monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    arena = Arena(4 * GRANULE)
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    assert arena.put(b"x") is None
    monkeypatch.undo()
    assert arena.reserve(4 * GRANULE) is not None


def test_a_process_that_may_not_have_an_arena_does_without():
    run = subprocess.run(
        [sys.executable, "-Pc", "from batchline.transport.sharing import *; print(Memory().arena)"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)),
        capture_output=True,
        text=True,
    )
    assert run.stdout == "None\n"
    says(run.stderr, "large tensors will be copied")


def test_a_python_that_was_built_without_memfd_create_has_arenas(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    arena = Memory().arena
    block = arena.put(b"shared")
    assert bytes(as_seen_by_another(block)) == b"shared"
    assert not os.get_inheritable(arena.address.descriptor)


def test_a_dead_owners_arena_is_open_only_while_something_refers_to_it():
    program = (
        "from batchline.transport.arena import *; import json\n"
        "block = Arena(GRANULE).put(b'left')\n"
        "print(json.dumps(block.fields()), flush=True); input()"
    )
    memory, pipe = Memory(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-Pc", program], stdin=pipe, stdout=pipe) as owner:
        address, *fields = json.loads(owner.stdout.readline())
        reference = Reference(memory.open(address), *fields)
        owner.kill()
    memory.tidy()
    here = reference.fields()[0]
    assert (bytes(reference), here.is_valid()) == (b"left", True)
    del reference
    assert not here.is_valid()


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1G"])
def test_a_bad_size_names_its_variable(monkeypatch, text):
    monkeypatch.setenv(ARENA_VARIABLE, text)
    with pytest.raises(ConfigError) as caught:
        Memory()
    says(caught, ARENA_VARIABLE, "megabytes")
