"""KServe v2 over HTTP and gRPC, and the metrics port. It keeps no state of its own."""
