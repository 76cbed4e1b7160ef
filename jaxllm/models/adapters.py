"""LoRA adapters: which modules may have one, and the stacks in which a model reads several.

An adapter is keyed by the checkpoint's modules, as in PEFT. So where a checkpoint fuses
projections, they share one `a`, in training too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxllm.errors import ArgumentError
from jaxllm.layers.linear import Role
from jaxllm.layers.lora import Lora as Lora
from jaxllm.layers.lora import restore
from jaxllm.models.decoder import Decoder, ParamPath, Params
from jaxllm.models.tensor_mapping import TensorMapping

HEAD = "lm_head"
PROJECTIONS: tuple[Role, ...] = ("projection", "per_head", "small_projection")
Adapter = dict[str, Lora]  # by the names that transformers has for the modules


class Target(NamedTuple):
    """A module of the checkpoint that may have a Lora."""

    in_features: int
    out_features: int
    role: Role
    parts: dict[ParamPath, TensorMapping]  # the model's modules, with their shares of its outputs

    @property
    def is_embedding(self) -> bool:
        return self.role == "embedding"

    @property
    def is_inner(self) -> bool:
        """Whether it is a projection, which PEFT's "all-linear" selects."""
        return self.role in PROJECTIONS


def find_targets(model: Decoder) -> dict[str, Target]:
    """Returns the modules that may have an adapter, by their names in the checkpoint.

    They are the projections, the head, and the embeddings unless an encoder shares them.
    """
    c, targets = model.config, dict[str, Target]()
    shapes = traverse_util.flatten_dict(model.param_shapes())
    for path, info in model.param_info().items():
        embeds = info.role == "embedding" and c.marker is None
        if embeds or info.role in PROJECTIONS:
            mapping, leaf = model.stored(path), shapes[path]
            name = model.PREFIXES[0] + mapping.name.removesuffix(".weight")
            rows, columns = replace(mapping, transposed=False).shape(leaf.shape)
            inputs, outputs = (rows, columns) if embeds else (columns, rows)
            targets.setdefault(name, Target(inputs, outputs, info.role, {})).parts[path[:-1]] = (
                mapping
            )
    # A tied head has no weight of its own, and may still have an adapter.
    head = Target(c.embedding_size, c.vocab_size, "head", {(HEAD,): TensorMapping(HEAD)})
    return targets if c.pooling else targets | {HEAD: head}


def is_adapter(tree: Any) -> bool:
    values = tree.values() if isinstance(tree, Mapping) else ()
    return any(isinstance(restore(value), Lora) for value in values)


def check_adapter(model: Decoder, adapter: Any) -> Adapter:
    """Checks an adapter against the model, and returns it with a Lora for each module.

    It may be given as the plain dicts that orbax or Flax restores.
    """
    if not is_adapter(adapter):
        raise ArgumentError(
            f"adapter is a {type(adapter).__name__} with no Lora in it; expected one from "
            "jaxllm.load_adapter or jaxllm.new_adapter. One that was restored as plain dicts needs "
            "its scale, so pass it in outside jax.jit, or restore it with a target"
        )
    targets, loras = find_targets(model), {name: restore(own) for name, own in adapter.items()}
    for name, lora in loras.items():
        if name not in targets or not isinstance(lora, Lora):
            raise ArgumentError(f"adapter[{name!r}] is not a Lora for one of the model's modules")
        given, (inputs, outputs, *_) = (np.shape(lora.a), np.shape(lora.b)), targets[name]
        if given != ((*given[0][:1], inputs), (outputs, *given[0][:1])):
            raise ArgumentError(
                f"adapter[{name!r}] has a of shape {given[0]} and b of {given[1]}; the model takes "
                f"(rank, {inputs}) and ({outputs}, rank)"
            )
    return loras


def stack_adapters(model: Decoder, adapters: Sequence[Adapter]) -> Params:
    """Stacks adapters into the collection "adapters" for `model.apply`.

    It is pure and differentiable. `Batch.adapters` chooses an adapter for each sequence; without
    it, all sequences get the first.
    """
    adapters = [check_adapter(model, adapter) for adapter in adapters]
    return fill_stacks(model, adapters, stack_shapes(model, adapters))


def fill_stacks(model: Decoder, adapters: Sequence[Adapter], like: Params) -> Params:
    """Stacks checked adapters, of which some may be empty, in the shapes of `like`."""
    # Outside a trace numpy does the work, since JAX would compile each of the small steps.
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(list(adapters)))
    xp: Any = jnp if traced else np
    stacks, shapes = {}, traverse_util.flatten_dict(like)

    def stack(matrices: list[Any], like: jax.ShapeDtypeStruct) -> jax.Array:
        _, rank, width = like.shape
        own = [xp.zeros((0, width), np.float32) if x is None else x for x in matrices]
        padded = xp.stack([xp.pad(x, ((0, rank - len(x)), (0, 0))) for x in own])
        return jnp.asarray(padded.astype(like.dtype))

    def up(lora: Lora, mapping: TensorMapping) -> Any:
        share = mapping.own_rows(xp.asarray(lora.b, np.float32))
        return lora.scale * share.reshape(-1, lora.rank).T

    for name, target in find_targets(model).items():
        loras = [adapter.get(name) for adapter in adapters]
        for path, mapping in target.parts.items():
            if (*path, "down") not in shapes:
                continue
            downs = [lora and xp.asarray(lora.a, np.float32) for lora in loras]
            ups = [lora and up(lora, mapping) for lora in loras]
            for key, matrices in (((*path, "down"), downs), ((*path, "up"), ups)):
                stacks[key] = stack(matrices, shapes[key])
    return dict(traverse_util.unflatten_dict(stacks))


def stack_shapes(model: Decoder, adapters: Sequence[Adapter], least_rank: int = 0) -> Params:
    """Returns the shapes that `stack_adapters` gives.

    Only a module that some adapter targets has an entry, or with `least_rank`, every projection.
    """
    shapes, dtype = {}, model.backend.activation_dtype(model.dtype)
    for name, target in find_targets(model).items():
        rank = max((adapter[name].rank for adapter in adapters if name in adapter), default=0)
        rank = max(rank, least_rank * target.is_inner)
        for path, mapping in target.parts.items() if rank else ():
            outputs = mapping.parts[mapping.part] if mapping.parts else target.out_features
            for key, width in (("down", target.in_features), ("up", outputs)):
                shapes[*path, key] = jax.ShapeDtypeStruct((len(adapters), rank, width), dtype)
    return dict(traverse_util.unflatten_dict(shapes))
