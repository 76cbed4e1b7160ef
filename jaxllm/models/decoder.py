"""The one decoder: embeddings, a stack of some family's layers, a norm and the output head."""

import functools
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.batch import Batch
from jaxllm.cache import PagedKVCache
from jaxllm.models.config import Config
from jaxllm.models.layers import Linear, RMSNorm, parameter
from jaxllm.models.step import PagedAttention, State, Step
from jaxllm.ops.backend import AttentionShape, Backend, BlockSpec
from jaxllm.ops.xla import XlaBackend

Params = dict[str, Any]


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

    def setup(self) -> None:
        c = self.config
        self.embed_tokens = Linear(c.hidden_size, c.vocab_size)
        self.norm = RMSNorm(c.rms_norm_eps)
        if not c.tie_word_embeddings:
            self.lm_head = Linear(c.hidden_size, c.vocab_size)

    @nn.compact
    def __call__(self, batch: Batch, cache: PagedKVCache) -> tuple[jax.Array, PagedKVCache]:
        c, backend = self.config, self.backend
        cos, sin = c.rope.cos_sin(batch.positions, c.head_size)
        attend = PagedAttention(backend, cache.dtype, batch)
        step = Step(backend, batch.num_tokens, cos, sin, attend)
        x = backend.embed(self.embed_tokens.weights()[0], batch.tokens, step.live)

        layer, states = self.layer(c, parent=None), []
        for index, state in enumerate(cache.layers):
            init = functools.partial(_init_layer, layer)
            params = parameter(self, f"layers_{index}", init, x, state, step)
            x, state = _apply_layer(layer, params, x, state, step)
            states.append(state)
        return self.norm(x, step), replace(cache, layers=tuple(states))

    def logits(self, hidden: jax.Array, live: jax.Array) -> jax.Array:
        """float32 [rows, vocab] for the hidden states that need them."""
        head: Linear = getattr(self, self.head_name)
        return self.backend.logits(hidden, head.weights()[0], live)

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
    def attention_shapes(
        self, block_size: int, kv_dtype: DTypeLike, weight_dtype: DTypeLike
    ) -> set[AttentionShape]:
        """The kinds of attention that a backend must have kernels for."""
        heads, scoring = self.config.num_attention_heads, self.config.scoring
        specs = self.block_specs(block_size, kv_dtype)
        return {AttentionShape(heads, spec, weight_dtype, scoring) for spec in specs}

    @nn.nowrap
    def param_shapes(self) -> Params:
        """The parameter tree with a ShapeDtypeStruct at each leaf. Allocates nothing."""

        def touch_everything(model: Decoder) -> None:
            batch = Batch.from_chunks([], block_size=16, tokens=1, seqs=1, max_blocks=1)
            cache = PagedKVCache.create(model.backend, model.block_specs(16, jnp.float32), 1)
            model.logits(model(batch, cache)[0], batch.num_tokens)

        plain = self.clone(backend=XlaBackend())  # whose operations take any shape and type
        variables = jax.eval_shape(lambda: plain.init(jax.random.key(0), method=touch_everything))
        return dict(variables["params"])


# The layers are unrolled, but under their own jit they are traced once rather than once each.
@functools.partial(jax.jit, static_argnums=0)
def _apply_layer(layer: DecoderLayer, params: Params, *args: Any) -> Any:
    return layer.apply({"params": params}, *args)


@functools.partial(jax.jit, static_argnums=0)
def _init_layer(layer: DecoderLayer, key: jax.Array, *args: Any) -> Any:
    return layer.init(key, *args)["params"]
