"""The Litestar app and its routes."""

import time
from datetime import UTC, datetime
from typing import Any

from litestar import Litestar, Response, get, post
from litestar.datastructures import State
from litestar.exceptions import HTTPException, ServiceUnavailableException
from litestar.handlers import HTTPRouteHandler

from jaxllm.api import errors, openapi, page
from jaxllm.api.http import access
from jaxllm.api.http.transport import HttpRequest
from jaxllm.api.jobs.bodies import MAX_BODY_BYTES, Body, GeneratingBody
from jaxllm.api.jobs.job import Json
from jaxllm.api.metrics import CONTENT_TYPE, exposition
from jaxllm.api.options import ServerOptions, check_names
from jaxllm.api.protocols import tokens
from jaxllm.api.protocols.chat import ChatBody
from jaxllm.api.protocols.completions import CompletionBody, GenerateBody
from jaxllm.api.protocols.embeddings import CohereEmbedBody, EmbeddingsBody
from jaxllm.api.protocols.messages import MessagesBody
from jaxllm.api.protocols.pooling import PoolingBody
from jaxllm.api.protocols.responses import ResponseBody
from jaxllm.api.protocols.scores import ClassifyBody, RerankBody, ScoreBody
from jaxllm.api.service import Service
from jaxllm.engine.async_engine import BackgroundEngine


def create_app(
    engine: BackgroundEngine, model_name: str, options: ServerOptions, on_loopback: bool
) -> Litestar:
    handlers = [
        _generating("/v1/chat/completions", ChatBody, "Reply to a chat."),
        _generating("/v1/completions", CompletionBody, "Continue prompts."),
        _generating("/v1/responses", ResponseBody, "Reply as OpenAI's Responses API does."),
        _generating("/v1/messages", MessagesBody, "Reply as Anthropic's Messages API does."),
        _generating("/generate", GenerateBody, "One text in, and one out."),
        _pooling(["/v1/embeddings"], EmbeddingsBody, "Embed texts."),
        _pooling(["/v2/embed"], CohereEmbedBody, "Embed texts, as Cohere's API does."),
        _pooling(["/v1/rerank", "/v2/rerank", "/rerank"], RerankBody, "Rank documents."),
        _pooling(["/score", "/v1/score"], ScoreBody, "Score pairs of texts."),
        _pooling(["/classify"], ClassifyBody, "Classify texts, or get their rewards."),
        _computing("/v1/messages/count_tokens", MessagesBody, tokens.count_tokens, "Count tokens."),
        _computing("/tokenize", tokens.TokenizeBody, tokens.tokenize, "Text or a chat to ids."),
        _computing("/detokenize", tokens.DetokenizeBody, tokens.detokenize, "Ids to text."),
        *(tokenizer_info, models, model, health, metrics, chat_page, document),
    ]
    check_names(model_name, engine.engine.requests.adapters)
    service = Service(engine, model_name, options.log_requests)
    return Litestar(
        handlers,
        state=State({"service": service, "created": int(time.time()), "handlers": handlers}),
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


def _pooling(paths: list[str], kind: type[PoolingBody[Any]], summary: str) -> HTTPRouteHandler:
    async def handle(request: HttpRequest, state: State) -> Response[Any]:
        service: Service = state.service
        return await service.pool(request, kind)

    return post(paths, status_code=200, summary=summary, body=kind)(handle)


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
    names = state.service.names
    entries = [_model_entry(request, state, name) for name in names]
    ends = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return {"object": "list", "data": entries} | (ends if errors.is_anthropic(request) else {})


@get("/v1/models/{name:path}", summary="Describe a model.")
async def model(request: HttpRequest, state: State) -> Json:
    asked = request.path_params["name"].strip("/")
    # A folder's name may have slashes at its ends.
    name = next((name for name in state.service.names if name.strip("/") == asked), asked)
    state.service.check_model(name)
    return _model_entry(request, state, name or state.service.model_name)


@get("/health", summary="200 while the engine runs, else 503.", public=True)
async def health(state: State) -> dict[str, str]:
    if failure := state.service.engine.failure:
        raise ServiceUnavailableException(str(failure))
    return {"status": "ok"}


@get("/metrics", summary="Statistics for Prometheus.", media_type=CONTENT_TYPE, public=True)
async def metrics(state: State) -> bytes:
    return exposition(state.service.engine.engine, state.service.model_name)


@get("/", summary="A chat page.", media_type="text/html", public=True)
async def chat_page() -> Response[str]:
    html, headers = page.load()
    return Response(html, headers=headers)


@get("/openapi.json", summary="This document.", public=True)
async def document(state: State) -> Json:
    return openapi.document(state.handlers, state.service.model_name)


def _model_entry(request: HttpRequest, state: State, name: str) -> Json:
    base, limit = state.service.model_name, state.service.factory.max_model_len
    if errors.is_anthropic(request):
        created = datetime.fromtimestamp(state.created, UTC)
        entry = {"id": name, "type": "model", "display_name": name, "created_at": created}
        return entry | {"lifecycle": "active", "max_input_tokens": limit}
    entry = {"id": name, "object": "model", "created": state.created, "owned_by": "jaxllm"}
    kinds = ["text", "image"] if state.service.factory.images else ["text"]
    entry |= {"parent": None if name == base else base, "input_modalities": kinds}
    return entry | {"max_model_len": limit}
