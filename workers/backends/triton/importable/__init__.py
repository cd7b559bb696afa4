"""Triton's modules. This folder goes on `sys.path`, which a model's spawned children inherit."""
