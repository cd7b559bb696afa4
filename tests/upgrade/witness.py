"""The `sitecustomize` of a release's processes. It notes each file of `batchline` that they import.

It also keeps out the editable install, which would supply any module that the release lacks.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


class ReleaseFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] != "batchline":
            return None
        if (spec := PathFinder.find_spec(name, path)) is None:
            raise ModuleNotFoundError(f"this release has no module {name!r}", name=name)
        with Path(__file__).with_name(f"{os.getpid()}.imports").open("a") as notes:
            print(spec.origin, file=notes)
        return spec


sys.meta_path.insert(0, ReleaseFinder)
