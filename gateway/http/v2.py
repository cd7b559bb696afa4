"""All of the routes under `/v2`, and the OpenAPI document that describes them."""

import asyncio
import copy
import functools
from importlib import resources
from typing import Any

import yaml

from ..admin import Admin
from ..inference import Inference
from ..waits import Waits
from .admin import AdminRoutes
from .exchange import Exchange
from .inference import InferenceRoutes
from .jobs.listing import ListingRoutes
from .jobs.sets import JobSetRoutes
from .jobs.single import JobRoutes
from .jobs.submitting import SubmitRoutes
from .replies import Reply, compressible_json
from .routes import Route

_MODEL = "/v2/models/{model}"


def v2_routes(inference: Inference, admin: Admin, waits: Waits) -> list[Route]:
    return [
        *InferenceRoutes(inference).routes(),
        *AdminRoutes(admin).routes(),
        *SubmitRoutes(inference).routes(),
        *JobRoutes(inference, waits).routes(),
        *JobSetRoutes(inference, waits).routes(),
        *ListingRoutes(inference).routes(),
        Route("GET HEAD", r"/v2/openapi\.json", _openapi_document),
    ]


async def _openapi_document(exchange: Exchange) -> Reply:
    return await asyncio.to_thread(_document_reply)


@functools.cache
def _document_reply() -> Reply:
    document = yaml.safe_load((resources.files(__package__) / "openapi.yaml").read_bytes())
    paths = document["paths"]
    for path in [path for path in paths if path.startswith(_MODEL)]:
        paths[path.replace(_MODEL, f"{_MODEL}/versions/{{version}}")] = _of_version(paths[path])
    return compressible_json(document)


def _of_version(path_item: dict[str, Any]) -> dict[str, Any]:
    """The `/versions/{version}` variant of a model's path, which openapi.yaml leaves out."""
    operations = copy.deepcopy(path_item)
    parameters = [*operations.pop("parameters"), {"$ref": "#/components/parameters/version"}]
    for operation in operations.values():
        operation["operationId"] += "OfVersion"
    return {"parameters": parameters, **operations}
