"""A worker's parent process, which keeps its instances running. It runs no model code."""
