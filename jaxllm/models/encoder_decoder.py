"""An encoder-decoder as one sequence: the encoder's tokens, a marker, then the decoder's.

So the scheduler, forks and swapping treat it like any other model's. Its layers' cache is a
`CrossAttention` group.
"""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.cache import specs
from jaxllm.layers.config import Config, LayerSpec
from jaxllm.layers.context import Halves, Memory, State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import project
from jaxllm.layers.mixers.attention import attention_projections
from jaxllm.layers.norm import Norm
from jaxllm.layers.past import Past
from jaxllm.models.applying import apply_layer
from jaxllm.models.decoder import Decoder, Tap


class CrossAttention(nn.Module):
    config: Config
    kind: LayerSpec

    def setup(self) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = attention_projections(self.config)

    def keys_and_values(self, memory: Memory, step: Step) -> list[jax.Array]:
        encoded = Step(step.backend, memory.live, adapters=memory.adapters)
        both = project(memory.hidden, encoded, self.k_proj, self.v_proj)
        return [y.reshape(len(y), -1, self.config.head_size) for y in both]

    def __call__(
        self, x: jax.Array, k: jax.Array, v: jax.Array, state: State, memory: Memory, step: Step
    ) -> jax.Array:
        q = self.q_proj(x, step).reshape(len(x), -1, self.config.head_size)
        mixed, _ = memory.context.attend(q, k, v, state, self.kind.attention)
        return self.o_proj(mixed.reshape(len(x), -1), step)


class CrossLayer(Layer):
    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c, memory = self.config, step.memory
        assert memory
        across = CrossAttention(c, self.kind, name="cross_attn")
        k, v = across.keys_and_values(memory, step)
        # Both writes come before both reads, or XLA would copy the pool between them.
        state = memory.context.store(k, v, state)
        y, state = self.mixer()(Norm(c, name="input_layernorm")(x, step), state, step)
        x = step.add_mixed(x, y)
        y = Norm(c, name="cross_layernorm")(x, step)
        x = step.add(x, across(y, k, v, state, memory, step))
        y = Norm(c, name="post_attention_layernorm")(x, step)
        return step.add_fed_forward(x, self.feed_forward()(y, step)), state

    @nn.nowrap
    def keeps(self) -> specs.CacheSpec:
        return specs.CrossAttention(self.config.kv_heads, self.config.head_size)


class EncoderDecoder(Decoder):
    """The layers that are tapped, and that `num_hidden_layers` counts, are the decoder's."""

    LAYER = CrossLayer

    def setup(self) -> None:
        super().setup()
        self.encoder_norm = Norm(self.config)

    def biases(self, step: Step) -> tuple[jax.Array, jax.Array]:
        """Returns the `AttentionParams.biases` of the encoder's layers, and of the decoder's."""
        raise NotImplementedError

    @nn.nowrap
    def encoder_layers(self) -> list[Layer]:
        raise NotImplementedError

    @nn.compact
    def run(
        self,
        tokens: Ints,
        positions: Ints,
        step: Step,
        past: Past,
        tap: Tap | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, Past]:
        marker, lengths = self.config.marker, past.layout.encoder_lengths
        assert marker is not None
        assert lengths is not None
        encoder_biases, decoder_biases = self.biases(step)
        halves = step.context.split(tokens, marker, past.arrays[lengths])
        x = step.mark_invalid(self.embed(tokens, positions, step))
        first = replace(step.for_half(halves.encoder), relative_biases=encoder_biases)
        rows = halves.decoder.rows
        encoded = self._encode(x, halves, past.state(0), first, remat)
        memory = Memory(encoded, first.live, halves.across, first.adapters)

        def in_order(x: jax.Array) -> jax.Array:
            return jnp.where(halves.places[:, None] < 0, 0, x[halves.places.clip(0, len(x) - 1)])

        own = replace(step.for_half(halves.decoder), memory=memory, relative_biases=decoder_biases)
        x, own = x[rows], replace(own, probes=step.probes)
        for index, layer in enumerate(self.layers()):
            x, state = apply_layer(self, f"layers_{index}", layer, x, past.state(index), own, remat)
            x, past = tap(index, in_order(x))[rows] if tap else x, past.with_state(index, state)
        return in_order(self.finish(x, own)), past.with_arrays({lengths: halves.state})

    @nn.nowrap
    def _encode(
        self, x: jax.Array, halves: Halves, like: State, step: Step, remat: bool
    ) -> jax.Array:
        """Its layers take turns with one small pool, whose blocks are `like` a decoder layer's."""
        rows, live, _ = halves.encoder

        def encode() -> jax.Array:
            y, blocks = x[rows], halves.scratch_blocks
            scratch = jax.tree.map(lambda a: jnp.zeros((blocks, *a.shape[1:]), a.dtype), like)
            for index, layer in enumerate(self.encoder_layers()):
                y, scratch = apply_layer(self, f"encoder_{index}", layer, y, scratch, step, remat)
            return self.encoder_norm(y, step)

        if halves.only_decodes:
            return jnp.zeros_like(x)
        if self.is_initializing():
            return encode()
        return self.backend.skip_unless(live > 0, encode, like=x)
