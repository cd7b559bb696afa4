"""A model's version folders, and which of them are served."""

import re
from pathlib import Path

from ..core.config import Document

_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
_NEARLY_A_VERSION = re.compile(r"[vV]?[0-9.]+")


def is_version(name: str) -> bool:
    return _VERSION.fullmatch(name) is not None


def version_folders(directory: Path) -> list[int]:
    return sorted(int(name) for name in _folders(directory) if is_version(name))


def misnamed_folders(directory: Path) -> list[str]:
    """The folders that were probably meant as versions."""
    return sorted(
        name
        for name in _folders(directory)
        if _NEARLY_A_VERSION.fullmatch(name) and not is_version(name)
    )


def served_versions(policy: Document, present: list[int]) -> tuple[int, ...]:
    """The versions that a `version_policy` picks from those present. Raises `ValueError`."""
    if "all" in policy:
        return tuple(present)
    if "specific" in policy:
        wanted = sorted(set(policy["specific"]["versions"]))
        if not (served := tuple(version for version in wanted if version in present)):
            raise ValueError(f"version_policy asks for {wanted}, but the folders are {present}")
        return served
    count = policy.get("latest", {}).get("num_versions") or 1
    return tuple(present[-count:])


def _folders(directory: Path) -> list[str]:
    return [path.name for path in directory.iterdir() if path.is_dir()]
