"""Which requests run together, and when. Nothing here waits, reads a clock or does IO."""
