"""The OpenAPI document, from the routes and the types that their bodies are parsed into."""

import re
from collections.abc import Sequence
from importlib.metadata import version

import msgspec
from litestar.handlers import HTTPRouteHandler

from jaxllm.api.jobs.bodies import GeneratingBody
from jaxllm.api.jobs.job import Json

PLACES = "#/components/schemas/{name}"
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Error(msgspec.Struct):
    error: ErrorDetail


def document(handlers: Sequence[HTTPRouteHandler], model_name: str, root_path: str) -> Json:
    bodies = {handler.opt["body"] for handler in handlers if "body" in handler.opt}
    kinds = [Error, *sorted(bodies, key=lambda body: body.__name__)]
    _, schemas = msgspec.json.schema_components(kinds, ref_template=PLACES)
    for body in bodies:
        schemas[body.__name__]["properties"]["model"] = {"enum": [model_name, None]}
    paths = {
        re.sub(r":\w+}", "}", path): {method.lower(): _operation(handler, path)}
        for handler in handlers
        for path in handler.paths
        for method in handler.http_methods
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxllm", "version": version("jaxllm")},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": KEYS},
    }


def _operation(handler: HTTPRouteHandler, path: str) -> Json:
    body = handler.opt.get("body")
    answers: Json = {str(handler.media_type or "application/json").partition(";")[0]: {}}
    if body and issubclass(body, GeneratingBody):
        answers["text/event-stream"] = {}
    operation: Json = {
        "summary": handler.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+):", path)
        ],
        "responses": {
            "200": {"description": "The answer.", "content": answers},
            "default": {"description": "An error.", "content": _json("Error")},
        },
    }
    if body:
        operation["requestBody"] = {"required": True, "content": _json(body.__name__)}
    if not handler.opt.get("public"):  # a key is needed only with --api-key
        operation["security"] = [*({name: []} for name in KEYS), {}]
    return operation


def _json(name: str) -> Json:
    return {"application/json": {"schema": {"$ref": PLACES.format(name=name)}}}
