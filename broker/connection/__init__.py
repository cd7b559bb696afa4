"""Reaching Redis: its address, connections, Sentinel and Cluster, and the embedded server."""
