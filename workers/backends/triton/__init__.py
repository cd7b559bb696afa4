"""Runs a `TritonPythonModel`, and gives it `triton_python_backend_utils`."""
