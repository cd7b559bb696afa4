"""CuPy models and CUDA IPC, on a real GPU."""

from support import gpu_cases

MODELS, FLAGS = gpu_cases.MODELS, gpu_cases.FLAGS


class TestOnAGpu(gpu_cases.Cases):
    pass
