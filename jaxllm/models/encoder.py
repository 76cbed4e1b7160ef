"""An encoder, such as BERT: every token sees its whole sequence, and nothing is cached.

It is a Decoder, so that loading, sharding, adapters and the engine treat it like any other model.
"""

from dataclasses import replace

import flax.linen as nn
import jax

from jaxllm.batch import Ints
from jaxllm.cache.specs import CacheSpec, EncoderOnly
from jaxllm.distributed.sharding import KvHeads
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.norm import Norm
from jaxllm.layers.past import Past
from jaxllm.models.applying import apply_layer
from jaxllm.models.decoder import Decoder, Tap


class EncoderLayer(Layer):
    """Its norms come after the residual sums."""

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y, state = self.mixer()(x, state, step)
        x = Norm(self.config, name="post_attention_layernorm")(step.add(x, y), step)
        y = self.feed_forward()(x, step)
        return Norm(self.config, name="post_feedforward_layernorm")(step.add(x, y), step), state

    @nn.nowrap
    def keeps(self) -> CacheSpec:
        return EncoderOnly(self.config.kv_heads, self.config.head_size)


class Encoder(Decoder):
    """Its `norm` follows the embeddings."""

    LAYER = EncoderLayer

    def biases(self, step: Step) -> jax.Array | None:
        """The `AttentionParams.biases` that all layers share, if there are any."""
        return None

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
        c = self.config
        x = self.norm(step.mark_invalid(self.embed(tokens, positions, step)), step)
        kv_heads = self.split.width(KvHeads(c.kv_heads), c.kv_heads)
        context, state = step.context.encoding(kv_heads, c.head_size)
        step = replace(step, context=context, relative_biases=self.biases(step))
        for index, layer in enumerate(self.layers()):
            x, state = apply_layer(self, f"layers_{index}", layer, x, state, step, remat)
            x = tap(index, x) if tap else x
        return x, past
