"""Which steps run, and where. Nothing here waits, reads a clock or does IO."""
