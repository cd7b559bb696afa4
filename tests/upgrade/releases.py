"""Earlier releases, taken from git, and how to run their code or this checkout's."""

import io
import os
import shutil
import subprocess
import tomllib
import zipfile
from pathlib import Path

from support import ROOT, lacking

#: Each release with its commit. Every test in this folder runs against each.
RELEASES = {"0.1.0": "75422142025226b93bccb32460ad8c1f123a7d78"}


class Release:
    """A release's package, laid out as it installs. It uses this environment's libraries."""

    def __init__(self, name, directory):
        self._root, source = directory / "installed", directory / "source"
        self.package = self._root / "batchline"
        with zipfile.ZipFile(io.BytesIO(_archive(name))) as archive:
            archive.extractall(source)
        project = tomllib.loads((source / "pyproject.toml").read_text())
        for package, folder in sorted(project["tool"]["setuptools"]["package-dir"].items()):
            shutil.copytree(source / folder, self._root.joinpath(*package.split(".")))
        shutil.copy(Path(__file__).with_name("witness.py"), self._root / "sitecustomize.py")
        #: What makes a Python process, and its children, run this release.
        self.env = {"PYTHONPATH": str(self._root)}

    def files_imported_by(self, pid):
        """The files of `batchline`, as `witness.py` noted them. Empty if it never ran there."""
        notes = self._root / f"{pid}.imports"
        return [Path(line) for line in notes.read_text().splitlines()] if notes.exists() else []


def _archive(name):
    if not shutil.which("git"):
        lacking(f"release {name} is taken from the project's history, which needs git")
    command = ["git", "archive", "--format=zip", RELEASES[name]]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        lacking(f"release {name} needs a full clone of the project: {os.fsdecode(done.stderr)}")
    return done.stdout
