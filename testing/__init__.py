"""Call a model in a unit test, with no server and no Redis."""

from ..core.errors import ConfigError
from .loaded import LoadedModel, load

__all__ = ["ConfigError", "LoadedModel", "load"]
