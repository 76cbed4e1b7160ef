"""`jaxllm serve`."""

import gc
from typing import Annotated

from cyclopts import Parameter

from jaxllm.engine.options import EngineOptions


def serve(
    model: str,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    served_model_name: str | None = None,
    timeout_keep_alive: int = 120,
    options: Annotated[EngineOptions, Parameter(name="*")] = EngineOptions(),  # noqa: B008
) -> None:
    """Serve a model over OpenAI's API.

    Parameters
    ----------
    model
        A Hugging Face hub id, or a folder.
    host
        The address to listen on.
    port
        The port to listen on. 0 takes any free one.
    served_model_name
        The name that clients ask for. By default, MODEL.
    timeout_keep_alive
        Seconds for which an idle connection is kept open.
    """
    from jaxllm.api.server import Server, bind
    from jaxllm.engine.startup import start_engine

    with bind(host, port) as listener:
        engine = start_engine(model, options)
        server = Server(engine, served_model_name or model, listener, timeout_keep_alive)
        gc.collect()
        gc.freeze()  # or each full collection would walk all of JAX, and stall every stream
        server.serve_until_stopped()
