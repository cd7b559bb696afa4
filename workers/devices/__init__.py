"""Where an instance computes. CuPy is imported only by an instance that has a GPU."""
