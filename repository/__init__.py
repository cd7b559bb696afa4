"""Reads and checks model repositories."""
