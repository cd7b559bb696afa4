"""Requests that travel together, and inputs that go by reference."""
