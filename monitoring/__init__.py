"""Seeing inside a fleet: its statistics, Prometheus metrics and OpenTelemetry spans."""
