"""`jaxllm serve`."""

import contextlib
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NoReturn

from cyclopts import Parameter

from jaxllm.api.catalog import Catalog
from jaxllm.api.options import ServerOptions
from jaxllm.cli.arguments import EngineFlags, ModelName, Seed
from jaxllm.errors import JaxllmError, first_line
from jaxllm.options import ClusterOptions, EngineOptions

if TYPE_CHECKING:
    from jaxllm.distributed.cluster import Cluster

log = logging.getLogger(__name__)

OPTIONS = ServerOptions, EngineOptions, ClusterOptions
FAILING_SECONDS = 3  # long enough for a router's health check to see the 503
USUAL_SPARE_ADAPTERS = 4


def serve(
    model: ModelName,
    /,
    *,
    server_options: Annotated[ServerOptions, Parameter(name="*")] = ServerOptions(),  # noqa: B008
    options: EngineFlags = EngineOptions(),  # noqa: B008
    hosts: Annotated[ClusterOptions, Parameter(name="*")] = ClusterOptions(),  # noqa: B008
    seed: Seed = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs, with a chat page.

    It also takes vLLM's options, and --config with a YAML file of them.
    """
    from jaxllm.api.http.tls import tls_context
    from jaxllm.api.server import Server, bind
    from jaxllm.api.tracing import Tracer
    from jaxllm.engine.ranks import follow
    from jaxllm.engine.startup import start_engine

    server_options.check_environment()
    name = Catalog(server_options.served_model_name or [model], options.adapters).name
    tls_context(server_options)  # so that a wrong file is found before the model loads
    endpoint = server_options.otlp_traces_endpoint
    tracer = Tracer(endpoint, name) if endpoint else None
    options = _with_room_for_adapters(replace(options, seed=seed), server_options, hosts)
    with _joined(hosts) as cluster:
        if cluster and cluster.rank:
            runner = start_engine(model, options, cluster).runner
            _settle()
            log.info("Following rank 0")
            follow(runner, cluster)
            return
        with bind(server_options.host, server_options.port) as listener:
            engine = start_engine(model, options, cluster)
            server = Server(engine, name, listener, server_options, tracer)
            if cluster:
                server.failing_seconds, cluster.on_failure = FAILING_SECONDS, server.abandon
                # uvicorn raises these signals again when it is done, before the other ranks have
                # been told to stop. This handler keeps them from ending the process.
                for number in (signal.SIGTERM, signal.SIGINT):
                    signal.signal(number, server.handle_exit)
            _settle()
            server.serve_until_stopped()


def _with_room_for_adapters(
    options: EngineOptions, server_options: ServerOptions, hosts: ClusterOptions
) -> EngineOptions:
    if not server_options.allow_runtime_lora_updating:
        return replace(options, max_loras=None)
    if hosts.nnodes > 1:
        raise JaxllmError("adapters cannot be loaded at run time on several hosts")
    return replace(options, max_loras=options.max_loras or USUAL_SPARE_ADAPTERS)


def _settle() -> None:
    from jaxllm.host import trim_heap

    gc.collect()
    trim_heap()
    gc.freeze()  # or each full collection would walk all of JAX, and stall every stream


@contextlib.contextmanager
def _joined(hosts: ClusterOptions) -> Iterator["Cluster | None"]:
    if hosts.nnodes == 1:
        yield None
        return
    from jaxllm.distributed.cluster import Cluster

    def stop(reason: str) -> NoReturn:
        """Exits at once: a thread may be waiting for another host, as JAX's own exit would."""
        try:
            print(f"jaxllm: error: {reason}", file=sys.stderr, flush=True)
            cluster.fail(reason)
        finally:
            os._exit(1)

    cluster = Cluster.join(hosts, on_failure=stop)
    signal.signal(signal.SIGTERM, signal.SIG_DFL if cluster.rank == 0 else _terminated)
    try:
        yield cluster
        cluster.on_failure = stop
        cluster.leave()
    except BaseException as error:
        if not isinstance(error, JaxllmError | KeyboardInterrupt):
            log.exception("Rank %d has failed", cluster.rank)
        stop(cluster.failure or first_line(error))


def _terminated(*_: object) -> NoReturn:
    raise JaxllmError("it got SIGTERM")
