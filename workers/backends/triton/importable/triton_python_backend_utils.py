"""Batchline's `triton_python_backend_utils`. Its names are defined in ../pb_utils.py."""

from batchline.workers.backends.triton.pb_utils import new_names as _new_names

globals().update(_new_names() | globals())  # A reload keeps the names that are tied to the model.
