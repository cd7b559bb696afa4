"""What producers use: `Client`, `AsyncClient` and their jobs."""
