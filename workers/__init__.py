"""Runs models: a supervisor, and one process for each instance with its batcher and backend."""
