"""A Triton model's large output is copied once, straight to where the next step reads it."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from batchline.core.tensor import to_array
from batchline.transport.arena import Reference
from batchline.workers.backends.triton.tensors import TritonTensor
from batchline.workers.devices.base import Device

X = np.arange(40_000, dtype=np.int32)


@pytest.fixture
def device(monkeypatch):
    device = Device()
    device.arena = device.open_memory(takes_gpu_inputs=False).arena
    monkeypatch.setattr(TritonTensor, "_copy_large", device.copy_to_arena)
    return device


@pytest.mark.parametrize("reach", [TritonTensor.as_numpy, np.from_dlpack])
def test_a_model_cannot_reach_an_output_that_has_left(device, reach):
    tensor = TritonTensor("Y", X)
    output = tensor._to_output(device)
    assert isinstance(output.data, Reference)
    block = np.frombuffer(device.arena.view(output.data), np.int32)
    assert not np.shares_memory(reach(tensor), block)
    tensor.as_numpy().fill(0)
    assert np.array_equal(to_array(output), X)


def test_a_tensor_that_is_returned_twice_lends_its_block_once(device):
    tensor = TritonTensor("Y", X)
    first, second = tensor._to_output(device), tensor._to_output(device)
    assert [type(first.data), type(second.data)] == [Reference, memoryview]
    assert np.array_equal(to_array(second), X)


def test_threads_that_fill_one_tensor_all_write_to_its_output(device):
    tensor, together = TritonTensor("Y", np.zeros((8, 2**20), np.int32)), threading.Barrier(8)

    def fill(row):
        together.wait()
        tensor.as_numpy()[row] = 1

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(fill, range(8)))
    assert to_array(tensor._to_output(device)).all()


def test_a_forked_child_keeps_a_tensor_that_its_parent_has_dropped(device):
    tensor, (wait, go) = TritonTensor("Y", X), os.pipe()
    if not (child := os.fork()):
        try:
            os.read(wait, 1)
            os._exit(not np.array_equal(tensor.as_numpy(), X))
        finally:
            os._exit(2)
    del tensor
    TritonTensor("Y", -X)
    os.write(go, b"1")
    os.close(wait)
    os.close(go)
    assert os.waitpid(child, 0)[1] == 0


def test_a_full_arena_gives_a_plain_copy(device):
    device.arena._gaps.clear()
    plain = device.copy_to_arena(X)
    assert type(plain) is np.ndarray
    assert np.array_equal(plain, X)
    assert not np.shares_memory(plain, X)


def test_a_shallow_copy_of_a_tensor_shares_its_array_and_not_its_block(device):
    tensor = TritonTensor("Y", X)
    twin = copy.copy(tensor)
    assert type(twin._array) is np.ndarray
    twin.as_numpy().fill(8)
    assert (to_array(tensor._to_output(device)) == 8).all()
