"""How a batch runs: inline, overlapped with the next on a GPU, or streaming its responses."""
