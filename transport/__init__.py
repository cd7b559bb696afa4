"""Everything ZeroMQ: the links that carry ensemble steps between coordinators and workers."""
