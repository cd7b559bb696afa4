"""Runs a model's processes in a Python environment of its own."""
