"""Runs a `TritonPythonModel`, and gives it `triton_python_backend_utils`.

    backend.py, decoupled.py, iterative.py   call `execute`, for each kind of model
    results.py                               turns what it returns into `Result`s
    pb_utils.py, importable/                 the module that the model imports
    requests.py, responses.py, senders.py, tensors.py, metrics.py   that module's classes
    runtime.py                               the state that those classes share with the backend

The classes that a model sees have only Triton's public names. So what this package needs of them
has a leading underscore, even where another of its modules uses it.
"""
