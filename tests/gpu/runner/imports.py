"""Names every import that the GPU tests and benchmarks need, and that this Python lacks."""

import ast
import contextlib
import importlib
import importlib.metadata
import sys
from unittest.mock import MagicMock

from environment import PROJECT, ROOT

#: What is lost without each. None is an error here: the `gpu` stage judges a lack of CuPy.
OPTIONAL = {
    "cupy": "every test and benchmark",
    "onnx": "the ONNX test",
    "onnxruntime": "the ONNX and embedding tests",
    "pynvml": "the test of the GPU's metrics",
    "pytest_timeout": "the time limit for each test",
    "torch": "the PyTorch tests",
}
_NOT_NEEDED = {"batchline", "support", "opentelemetry", "triton_python_backend_utils"}
_NOT_NEEDED |= {"c_python_backend_utils", *sys.stdlib_module_names}
_NOT_NEEDED |= {"tokenizers", "transformers"}  # The examples' stages have paths of their own.
_NOT_NEEDED |= {"openvino", "tensorflow", "treelite"}  # Their backends run only on the CPU.
_NOT_NEEDED |= {"obstore", "pyarrow", "python_calamine"}  # No stage reads a bucket or a table.


def imported_modules():
    """Other projects' modules that the source names, or the tests and the helpers they use."""
    folders = PROJECT["tool"]["setuptools"]["package-dir"].values()
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    tests = ROOT / "tests"
    paths += [ROOT / "benchmarks/gpu.py", tests / "conftest.py", tests / "support/__init__.py"]
    paths += [tests / "gpu/conftest.py", *tests.glob("gpu/test_*.py")]
    modules = set(OPTIONAL)
    for path in paths:  # It grows by each helper that is found.
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (not node.level or tests in path.parents):
                module = ".".join(filter(None, [node.level and "support", node.module]))
                names = [module, *(f"{module}.{a.name}" for a in node.names if module == "support")]
            for name in names:
                helper = tests / f"{name.replace('.', '/')}.py"
                if helper.exists() and helper not in paths:
                    paths.append(helper)
                if name.partition(".")[0] not in _NOT_NEEDED:
                    modules.add(name)
    return modules


def failures(module):
    """Yields each module that keeps this one from being imported, and why.

    One that is absent is replaced by a mock, so that the next one comes to light.
    """
    mocked = set()
    while True:
        try:
            importlib.import_module(module)
            return
        except Exception as error:
            cause = error
            while cause and not isinstance(cause, ModuleNotFoundError):
                cause = cause.__cause__ or cause.__context__
            if not cause or not cause.name or cause.name in mocked:
                if not any(isinstance(each, MagicMock) for each in list(sys.modules.values())):
                    yield module, f"{type(error).__name__}: {error}"
                return
        mocked.add(name := cause.name)
        if not isinstance(sys.modules.get(name.rpartition(".")[0]), MagicMock):
            yield name, "not installed" + ("" if name == module else f", and {module} needs it")
        sys.modules[name] = MagicMock(__path__=[], __spec__=None)


def wrong_versions():
    """Imports that are there, but not in a version that Batchline works with."""
    with contextlib.suppress(ImportError):  # It comes with pytest.
        from packaging.requirements import Requirement

        for wanted in map(Requirement, PROJECT["project"]["dependencies"]):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found = importlib.metadata.version(wanted.name)
                if not wanted.specifier.contains(found, prereleases=True):
                    yield f"{wanted.name} is {found}, and Batchline needs {wanted.specifier}"


def main():
    problems = list(wrong_versions())
    modules = imported_modules()
    needed = sorted(module for module in modules if module.partition(".")[0] not in OPTIONAL)
    for module, loss in OPTIONAL.items():
        try:
            print(module, getattr(importlib.import_module(module), "__version__", ""))
        except Exception as error:
            print(f"Without {module}, {loss} must be left out: {error}")
    problems += [f"{name}: {why}" for module in needed for name, why in failures(module)]
    for problem in problems:
        print("MISSING", problem)
    if problems:
        sys.exit("`python3 tests/gpu/fetch.py` fetches all but numpy; see docs/gpu.md.")


if __name__ == "__main__":
    main()
