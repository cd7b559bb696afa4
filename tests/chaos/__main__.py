"""`make chaos`."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from .run import plan, run

parser = argparse.ArgumentParser(prog="make chaos ARGS=")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--requests", type=int, default=50_000, help="the least to send")
parser.add_argument("--faults", type=int, default=42, help="the least to inflict")
parser.add_argument("--no-ownership-check", action="store_true", help="to see the checker fail")
options = parser.parse_args()

directory = Path(tempfile.mkdtemp(prefix="chaos-"))
calls, faults, found, excused = run(
    directory,
    plan(options.seed),
    seed=options.seed,
    requests=options.requests,
    least_faults=options.faults,
    checks_ownership=not options.no_ownership_check,
)
print(f"\n{len(calls):,} requests through {len(faults)} faults")
print(*(f"{count:,} {name}" for name, count in Counter(c.model for c in calls).items()), sep=", ")
print(f"{excused} streams and requests of sequences ended with Unavailable, as they may")
for kind, offenders in found.items():
    print(f"{len(offenders)} {kind}", *offenders[:8], sep="\n    ")
if any(found.values()):
    sys.exit(f"The logs are in {directory}")
shutil.rmtree(directory)
