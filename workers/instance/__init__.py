"""The process of one model instance: its IO loop, and the outbox through which it answers."""
