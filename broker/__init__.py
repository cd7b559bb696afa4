"""Everything Redis: keys, scripts, queues, leases, the registry and the embedded server."""
