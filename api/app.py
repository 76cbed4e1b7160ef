"""The Litestar app and its routes."""

import time
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from litestar import Litestar, Response, get, post
from litestar.datastructures import State
from litestar.exceptions import HTTPException, ServiceUnavailableException
from litestar.handlers import HTTPRouteHandler

from jaxllm.api import errors, lora, openapi, page, routes
from jaxllm.api.catalog import Catalog
from jaxllm.api.http import access
from jaxllm.api.http.readiness import Readiness
from jaxllm.api.http.transport import HttpRequest
from jaxllm.api.jobs.bodies import MAX_BODY_BYTES, Body, GeneratingBody
from jaxllm.api.jobs.job import Json
from jaxllm.api.metrics import CONTENT_TYPE, exposition
from jaxllm.api.options import ServerOptions
from jaxllm.api.protocols import tokens
from jaxllm.api.protocols.messages import MessagesBody
from jaxllm.api.protocols.pooling import PoolingBody
from jaxllm.api.service import Service
from jaxllm.engine.async_engine import BackgroundEngine


def create_app(
    engine: BackgroundEngine,
    model_name: str,
    options: ServerOptions,
    on_loopback: bool,
    readiness: Readiness,
) -> Litestar:
    handlers = [
        *(_generating(path, *route) for path, route in routes.GENERATING.items()),
        *(_pooling(path, *route) for path, route in routes.POOLING.items()),
        _computing("/v1/messages/count_tokens", MessagesBody, tokens.count_tokens, "Count tokens."),
        _computing("/tokenize", tokens.TokenizeBody, tokens.tokenize, "Text or a chat to ids."),
        _computing("/detokenize", tokens.DetokenizeBody, tokens.detokenize, "Ids to text."),
        *(tokenizer_info, models, model, health, ready, release, metrics, chat_page, document),
        *((lora.load, lora.unload) if options.allow_runtime_lora_updating else ()),
    ]
    names = model_name, *options.served_model_name[1:]
    service = Service(engine, Catalog(names, engine.engine.requests.adapters), options.log_requests)
    state = {"service": service, "created": int(time.time()), "readiness": readiness}
    return Litestar(
        handlers,
        state=State(state | {"handlers": handlers, "root_path": options.root_path}),
        on_startup=[engine.start],
        on_shutdown=[engine.stop],
        guards=access.guards(options, on_loopback),
        cors_config=access.cors(options.allowed_origins),
        exception_handlers=dict.fromkeys((Exception, HTTPException), errors.error_response),
        request_max_body_size=MAX_BODY_BYTES,
        openapi_config=None,
        logging_config=None,
    )


def _generating(path: str, kind: type[GeneratingBody], summary: str) -> HTTPRouteHandler:
    async def handle(request: HttpRequest, state: State) -> Response[Any]:
        service: Service = state.service
        return await service.generate(request, kind)

    return post(path, status_code=200, summary=summary, body=kind)(handle)


def _pooling(path: str, kind: type[PoolingBody[Any]], summary: str) -> HTTPRouteHandler:
    async def handle(request: HttpRequest, state: State) -> Response[Any]:
        service: Service = state.service
        return await service.pool(request, kind)

    return post(path, status_code=200, summary=summary, body=kind)(handle)


def _computing(path: str, kind: type[Body], answer: Any, summary: str) -> HTTPRouteHandler:
    async def handle(request: HttpRequest, state: State) -> Response[Any]:
        service: Service = state.service
        return await service.compute(request, kind, answer)

    return post(path, status_code=200, summary=summary, body=kind)(handle)


@get("/tokenizer_info", summary="The special tokens and the chat template.")
async def tokenizer_info(state: State) -> Json:
    return tokens.tokenizer_info(state.service.factory)


@get("/v1/models", summary="List the model and its adapters.")
async def models(request: HttpRequest, state: State) -> Json:
    names = state.service.catalog.names
    entries = [_model_entry(request, state, name) for name in names]
    ends = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return {"object": "list", "data": entries} | (ends if errors.is_anthropic(request) else {})


@get("/v1/models/{name:path}", summary="Describe a model.")
async def model(request: HttpRequest, state: State) -> Json:
    asked = request.path_params["name"].strip("/")
    # A folder's name may have slashes at its ends.
    name = next((name for name in state.service.catalog.names if name.strip("/") == asked), asked)
    state.service.catalog.adapter_for(name)
    return _model_entry(request, state, name or state.service.catalog.name)


@get("/health", summary="200 while the engine runs, else 503.", public=True)
async def health(state: State) -> dict[str, str]:
    if failure := state.service.engine.failure:
        raise ServiceUnavailableException(str(failure))
    return {"status": "ok"}


@get("/ready", summary="200 while a proxy should send requests here, else 503.", public=True)
async def ready(state: State) -> dict[str, str]:
    if not state.readiness.ask() or state.service.engine.failure:
        raise ServiceUnavailableException("the server is shutting down")
    return {"status": "ok"}


@get("/version", summary="jaxllm's version.")
async def release() -> dict[str, str]:
    return {"version": version("jaxllm")}


@get("/metrics", summary="Statistics for Prometheus.", media_type=CONTENT_TYPE, public=True)
async def metrics(state: State) -> bytes:
    return exposition(state.service.engine.engine, state.service.catalog.name)


@get("/", summary="A chat page.", media_type="text/html", public=True)
async def chat_page() -> Response[str]:
    html, headers = page.load()
    return Response(html, headers=headers)


@get("/openapi.json", summary="This document.", public=True)
async def document(state: State) -> Json:
    return openapi.document(state.handlers, state.service.catalog.name, state.root_path)


def _model_entry(request: HttpRequest, state: State, name: str) -> Json:
    base, limit = state.service.catalog.name, state.service.factory.max_model_len
    if errors.is_anthropic(request):
        created = datetime.fromtimestamp(state.created, UTC)
        entry = {"id": name, "type": "model", "display_name": name, "created_at": created}
        return entry | {"lifecycle": "active", "max_input_tokens": limit}
    entry = {"id": name, "object": "model", "created": state.created, "owned_by": "jaxllm"}
    kinds = ["text", "image"] if state.service.factory.images else ["text"]
    entry |= {
        "parent": base if name in state.service.catalog.adapters else None,
        "input_modalities": kinds,
    }
    return entry | {"max_model_len": limit}
