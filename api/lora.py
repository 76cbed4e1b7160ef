"""vLLM's routes that load and unload LoRA adapters. They exist only if the operator says so."""

import asyncio
import logging
from typing import Annotated

import msgspec
from litestar import post
from litestar.datastructures import State

from jaxllm.api.http.transport import HttpRequest
from jaxllm.api.jobs.bodies import B, Body, parse
from jaxllm.api.service import Service
from jaxllm.errors import JaxllmError, RequestError

log = logging.getLogger(__name__)

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
FolderOrHubId = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]{1,255}$")]


class UnloadBody(Body):
    lora_name: Name


class LoadBody(UnloadBody):
    lora_path: FolderOrHubId
    load_inplace: bool | None = None


@post("/v1/load_lora_adapter", status_code=200, summary="Load an adapter.", body=LoadBody)
async def load(request: HttpRequest, state: State) -> str:
    service: Service = state.service
    body, store = await _read(request, service, LoadBody), service.engine.engine.adapters
    assert store
    if (name := body.lora_name) in service.catalog.own:
        raise RequestError(f"{name!r} is the model's own name; choose another", "lora_name")
    try:
        await asyncio.to_thread(store.load, name, body.lora_path, bool(body.load_inplace))
    except RequestError:
        raise
    except JaxllmError as error:
        raise RequestError(str(error), "lora_path") from None
    log.info("Loaded the adapter %r from %r", name, body.lora_path)
    return f"Success: the adapter {name!r} is loaded."


@post("/v1/unload_lora_adapter", status_code=200, summary="Unload an adapter.", body=UnloadBody)
async def unload(request: HttpRequest, state: State) -> str:
    service: Service = state.service
    body, store = await _read(request, service, UnloadBody), service.engine.engine.adapters
    assert store
    store.unload(body.lora_name)
    log.info("Unloaded the adapter %r", body.lora_name)
    return f"Success: the adapter {body.lora_name!r} is unloaded."


async def _read(request: HttpRequest, service: Service, kind: type[B]) -> B:
    async with service.lanes.read(request) as upload:
        if upload.lane:
            raise RequestError("the body is far longer than a name and a path")
        return parse(upload.data, kind)
