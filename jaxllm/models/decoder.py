"""The one decoder: embeddings, a stack of some family's layers, a norm and the output head."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.cache import PagedKVCache
from jaxllm.errors import JaxllmError
from jaxllm.models.config import Config
from jaxllm.models.layers import Linear, RMSNorm, parameter
from jaxllm.models.step import Attend, PagedAttention, State, Step
from jaxllm.ops.backend import AttentionShape, Backend, BlockSpec
from jaxllm.ops.xla import XlaBackend

Params = dict[str, Any]
Tap = Callable[[int, jax.Array], jax.Array]  # a layer, and the residual stream after it
BLOCK_SIZE = 16


class DecoderLayer(nn.Module):
    """What a family defines."""

    config: Config

    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        raise NotImplementedError


class Decoder(nn.Module):
    """`apply({"params": params}, batch, cache)` gives hidden states and the new cache."""

    config: Config
    layer: type[DecoderLayer]
    backend: Backend
    dtype: str = "float32"  # that its weights were loaded in
    eos_ids: tuple[int, ...] = ()
    folder: Path | None = None  # holds its config and its tokenizer

    def setup(self) -> None:
        c = self.config
        self.embed_tokens = Linear(c.hidden_size, c.vocab_size)
        self.norm = RMSNorm(c.rms_norm_eps)
        if not c.tie_word_embeddings:
            self.lm_head = Linear(c.hidden_size, c.vocab_size)

    def __call__(
        self, batch: Batch, cache: PagedKVCache, tap: Tap | None = None
    ) -> tuple[jax.Array, PagedKVCache]:
        """`tap` sees the residual stream [tokens, hidden] after each layer, and may replace it."""
        attend = PagedAttention(self.backend, cache.dtype, batch)
        flat = batch.tokens, batch.positions, batch.num_tokens
        hidden, states = self.run(*flat, attend, cache.layers, tap)
        return hidden, replace(cache, layers=tuple(states))

    @nn.compact
    def run(
        self,
        tokens: Ints,
        positions: Ints,
        live: jax.Array,
        attend: Attend,
        states: Sequence[State],
        tap: Tap | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, list[State]]:
        """The forward pass, with any way to attend."""
        c, backend = self.config, self.backend
        step = Step(backend, live, *c.rope.cos_sin(positions, c.head_size), attend)
        x = backend.embed(self.embed_tokens.weights()[0], tokens, live)

        layer, new_states = self.layer(c, parent=None), []
        apply = _recompute_layer if remat else _apply_layer
        for index, state in enumerate(states):
            init = functools.partial(_init_layer, layer)
            params = parameter(self, f"layers_{index}", init, x, state, step)
            x, state = apply(layer, params, x, state, step)
            x = tap(index, x) if tap else x
            new_states.append(state)
        return self.norm(x, step), new_states

    def logits(self, hidden: jax.Array, live: jax.Array | None = None) -> jax.Array:
        """float32 [rows, vocab] for the hidden states that need them."""
        head: Linear = getattr(self, self.head_name)
        live = jnp.int32(len(hidden)) if live is None else live
        return self.backend.logits(hidden, head.weights()[0], live)

    def lens(self, residual: jax.Array) -> jax.Array:
        """The logits [..., vocab] of a residual stream [..., hidden], as if no layer followed."""
        x = jnp.reshape(residual, (-1, self.config.hidden_size))
        step = Step(self.backend, jnp.int32(len(x)), None, None, None)  # type: ignore[arg-type]
        return self.logits(self.norm(x, step)).reshape(*residual.shape[:-1], -1)

    @nn.nowrap
    def new_cache(
        self, num_blocks: int, block_size: int = BLOCK_SIZE, dtype: DTypeLike | None = None
    ) -> PagedKVCache:
        """An empty cache, by default in the type that the weights were loaded in."""
        specs = self.block_specs(block_size, jnp.dtype(dtype or self.dtype))
        return PagedKVCache.create(self.backend, specs, num_blocks)

    @nn.nowrap
    def origin(self) -> Path:
        if self.folder is None or not (self.folder / "config.json").is_file():
            raise JaxllmError(f"the folder that the model was loaded from is gone: {self.folder}")
        return self.folder

    @property
    def head_name(self) -> str:
        """The only entry of the parameters that `logits` reads."""
        return "embed_tokens" if self.config.tie_word_embeddings else "lm_head"

    @nn.nowrap
    def block_specs(self, block_size: int, dtype: DTypeLike) -> list[BlockSpec]:
        """What each layer keeps in the cache."""
        c = self.config
        return [BlockSpec(block_size, c.kv_heads, c.head_size, dtype)] * c.num_hidden_layers

    @nn.nowrap
    def attention_shapes(self, block_size: int, kv_dtype: DTypeLike) -> set[AttentionShape]:
        """The kinds of attention that a backend must have kernels for."""
        heads, scoring = self.config.num_attention_heads, self.config.scoring
        specs = self.block_specs(block_size, jnp.dtype(kv_dtype))
        return {AttentionShape(heads, spec, jnp.dtype(self.dtype), scoring) for spec in specs}

    @nn.nowrap
    def param_shapes(self) -> Params:
        """The parameter tree with a ShapeDtypeStruct at each leaf. Allocates nothing."""
        layer: Any = self.layer  # mypy does not know that a class is hashable
        return _param_shapes(self.config, layer)


@functools.cache
def _param_shapes(config: Config, layer: type[DecoderLayer]) -> Params:
    def touch_everything(model: Decoder) -> None:
        batch = Batch.from_chunks([], block_size=BLOCK_SIZE, tokens=1, seqs=1, max_blocks=1)
        model.logits(model(batch, model.new_cache(1))[0])

    model = Decoder(config, layer, XlaBackend(), parent=None)  # which takes any shape and type
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), method=touch_everything))
    return dict(variables["params"])


# The layers are unrolled, but under their own jit they are traced once rather than once each.
@functools.partial(jax.jit, static_argnums=0)
def _apply_layer(layer: DecoderLayer, params: Params, *args: Any) -> Any:
    return layer.apply({"params": params}, *args)


# Like jax.checkpoint, under which XLA:CPU would recompute all layers early and save little.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recompute_layer(layer: DecoderLayer, params: Params, x: jax.Array, *args: Any) -> Any:
    return _apply_layer(layer, params, x, *args)


def _keep_inputs(layer: DecoderLayer, *inputs: Any) -> Any:
    return _apply_layer(layer, *inputs), inputs


def _recompute(layer: DecoderLayer, inputs: Any, cotangents: Any) -> Any:
    params, x, *args = inputs
    x = jnp.where(jnp.isnan(cotangents[0]), cotangents[0], x)  # the same x, but not ready sooner
    _, backward = jax.vjp(lambda params, x: _apply_layer(layer, params, x, *args), params, x)
    return *backward(cotangents), *(None for _ in args)


_recompute_layer.defvjp(_keep_inputs, _recompute)


@functools.partial(jax.jit, static_argnums=0)
def _init_layer(layer: DecoderLayer, key: jax.Array, *args: Any) -> Any:
    return layer.init(key, *args)["params"]
