"""Everything ZeroMQ and shared memory: what carries ensemble steps, and their tensors."""
