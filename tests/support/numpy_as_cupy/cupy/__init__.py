"""A stand-in for CuPy, made of numpy. It can show faults in our logic, and says nothing of CUDA.

It is as awkward as CUDA is allowed to be: a copy happens only when something waits for it, and
memory is overwritten as soon as its pool could reuse it.
"""

import weakref

import numpy as np

from batchline.workers.backends.triton import dlpack

from . import cuda

__version__ = "stand-in"
_PLAIN, _CUDA = 1, 2


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values, lease=None):
        self._values, self._lease = np.asarray(values), lease
        self.data = cuda.Pointer(self._values.ctypes.data)
        self.device = cuda.Device(cuda.runtime.getDevice())

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._values, name)
        return _lifted(found, self._lease) if callable(found) else found

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, function, method, *arguments, **options):
        if any(isinstance(argument, np.ndarray) for argument in arguments):
            raise TypeError("Unsupported type numpy.ndarray")
        return _lifted(getattr(function, method))(*arguments, **options)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return ndarray(self._values[index], self._lease)

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray) and value.shape:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        _lifted(self._values.__setitem__)(index, value)

    def __dlpack_device__(self):
        return _CUDA, self.device.id

    def __dlpack__(self, *, stream=None):
        _lent.append(self)
        capsule = self._values.__dlpack__()
        dlpack._header(capsule).device_type = _CUDA
        return capsule

    def get(self):
        cuda.get_current_stream().synchronize()
        return self._values.copy()


_lent = []


def _lifted(function, lease=None):
    def bare(value):
        if isinstance(value, tuple):
            return tuple(map(bare, value))
        return value._values if isinstance(value, ndarray) else value

    def call(*arguments, **options):
        cuda.get_current_stream().run()
        result = function(*bare(arguments), **{name: bare(v) for name, v in options.items()})
        return ndarray(result, lease) if isinstance(result, np.ndarray | np.generic) else result

    return call


def empty(shape, dtype=float):
    if np.prod(shape, dtype=float) > 2**40:
        raise MemoryError("Out of memory allocating that many bytes")
    values, lease, stream = np.empty(shape, dtype), cuda.Lease(), cuda.get_current_stream()
    weakref.finalize(lease, stream.queue.append, lambda: cuda.spoil(values))
    return ndarray(values, lease)


def asarray(values):
    return values if isinstance(values, ndarray) else ndarray(np.array(values))


def ascontiguousarray(array):
    return array if array.flags.c_contiguous else array.copy()


def from_dlpack(source):
    capsule = source
    if hasattr(source, "__dlpack__"):
        with cuda.Device(source.__dlpack_device__()[1]):
            capsule = source.__dlpack__(stream=1)
    header = dlpack._header(capsule)
    assert header.device_type == _CUDA, "CPU arrays cannot be directly imported to CuPy"
    header.device_type = _PLAIN
    return ndarray(dlpack.from_dlpack(capsule))


def RawKernel(_source, name):
    """The tests have one that writes out of bounds, and one that never ends."""
    kernel = {"wild": cuda.fault, "endless": cuda.hang}[name]
    return lambda *_: cuda.get_current_stream().queue.append(kernel)


class get_default_memory_pool:
    def free_all_blocks(self):
        pass


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    found = getattr(np, name)
    return found if isinstance(found, type) else _lifted(found)
