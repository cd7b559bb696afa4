"""Runs first in each process that a test starts. There are hundreds, so their imports count."""

import os
import sys

# redis-py loads OpenTelemetry's SDK wherever that is installed, which it is for one test's sake.
# A process that is not told to export runs as it would without the `otel` extra.
if not any(name.startswith("OTEL_") for name in os.environ):
    sys.modules["opentelemetry"] = None
