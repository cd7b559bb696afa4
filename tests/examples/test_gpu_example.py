import importlib.util

from support import lacking
from support.examples import check_gpu_example


def test_the_gpu_example_also_runs_on_the_cpu_and_joins_no_fleet(tmp_path):
    if importlib.util.find_spec("torch") is None:
        lacking("PyTorch is not installed: run `make .venv/.has-test-torch`")
    check_gpu_example(CUDA_VISIBLE_DEVICES="", BATCHLINE_REDIS=f"unix://{tmp_path}/a-real-fleet")
