"""`jaxllm serve`."""

import gc
from typing import Annotated

from cyclopts import Parameter

from jaxllm.api.options import ServerOptions, check_names
from jaxllm.engine.options import EngineOptions


def serve(
    model: str,
    /,
    *,
    server_options: Annotated[ServerOptions, Parameter(name="*")] = ServerOptions(),  # noqa: B008
    options: Annotated[EngineOptions, Parameter(name="*")] = EngineOptions(),  # noqa: B008
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs, with a chat page.

    Parameters
    ----------
    model
        A Hugging Face hub id, a folder, a .gguf file, or owner/name:file.gguf on the hub.
    """
    from jaxllm.api.server import Server, bind
    from jaxllm.checkpoint.heap import trim_heap
    from jaxllm.engine.startup import start_engine

    name = server_options.served_model_name or model
    check_names(name, options.adapters)
    with bind(server_options.host, server_options.port) as listener:
        engine = start_engine(model, options)
        server = Server(engine, name, listener, server_options)
        gc.collect()
        trim_heap()
        gc.freeze()  # or each full collection would walk all of JAX, and stall every stream
        server.serve_until_stopped()
