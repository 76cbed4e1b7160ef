"""What a rank does in a cluster: it checks that it is like the others, and follows rank 0."""

import hashlib
import queue
import threading
from collections.abc import Iterable
from dataclasses import fields
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from jaxllm.checkpoint.matching import Parameters
from jaxllm.distributed.cluster import Cluster, Order
from jaxllm.models.decoder import Decoder
from jaxllm.options import EngineOptions
from jaxllm.runner.runner import Runner

# These name a host's own files. What is in them is compared, or matters only to rank 0.
OWN = ("revision", "hf_token_path", "chat_template", "lora_modules", "allowed_local_media_path")
IDLE_SECONDS = 1


def settings(options: EngineOptions, nnodes: int) -> dict[str, Any]:
    shared = (field.name for field in fields(options) if field.name not in OWN)
    return {
        "--nnodes": nnodes,
        **{f"the version of {name}": version(name) for name in ("jaxllm", "jax", "jaxlib")},
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in shared},
        "--lora-modules": list(options.adapters),
    }


def description(model: Decoder) -> dict[str, Any]:
    config = {f"the model's {name}": value for name, value in vars(model.config).items()}
    return {"the model's family": type(model).__module__, **config, "the model's type": model.dtype}


def sample(parameters: Parameters) -> Iterable[Any]:
    """The first row of every parameter, which tells one fine-tune of a model from another."""
    for parameter in parameters.values():
        tensor = parameter.tensors[0]
        yield tensor.read_part(0, slice(0, getattr(tensor, "paired", 0) or 1))


def checksum(trees: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for tree in trees:
        for leaf in jax.tree.leaves(tree):
            digest.update(np.asarray(leaf).tobytes())
    return f"the checksum {digest.hexdigest()[:12]}"


def follow(runner: Runner, cluster: Cluster) -> None:
    """Runs what rank 0 runs, until it leaves."""
    orders: queue.SimpleQueue[Order | Exception | None] = queue.SimpleQueue()

    def receive() -> None:
        try:
            for order in cluster.orders():
                orders.put(order)
            orders.put(None)
        except Exception as error:
            orders.put(error)

    # On a thread of its own, since the wait cannot be interrupted.
    threading.Thread(target=receive, name="jaxllm-orders", daemon=True).start()
    while True:
        try:
            order = orders.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            # No result is read here, so rank 0 may be waiting for a step that has failed.
            jax.block_until_ready(runner.state)
            continue
        if order is None:
            return
        if isinstance(order, Exception):
            raise order
        runner.execute(*order)
