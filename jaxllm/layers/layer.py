"""One layer of a model: a mixer, such as attention, and then a feed-forward branch.

In every family, modules and parameters have the names that they have in Llama's checkpoints.
"""

import flax.linen as nn
import jax

from jaxllm.layers.attention import SelfAttention
from jaxllm.layers.config import Config, LayerSpec
from jaxllm.layers.context import State, Step
from jaxllm.layers.mlp import MLP
from jaxllm.layers.norm import Norm
from jaxllm.ops.backend import BlockSpec, StateSpec


class Layer(nn.Module):
    """The usual layer, in which each branch reads a normalised input."""

    config: Config
    kind: LayerSpec

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y = Norm(self.config, name="input_layernorm")(x, step)
        y, state = self.mixer()(y, state, step)
        x = step.add(x, y)
        y = Norm(self.config, name="post_attention_layernorm")(x, step)
        return step.add(x, self.feed_forward()(y, step)), state

    @nn.nowrap
    def mixer(self) -> nn.Module:
        return SelfAttention(self.config, self.kind, name="self_attn")

    @nn.nowrap
    def feed_forward(self) -> nn.Module:
        return MLP(self.config, name="mlp")

    @nn.nowrap
    def keeps(self, keys_and_values: BlockSpec) -> BlockSpec | StateSpec:
        """What it has in each block of the cache."""
        return keys_and_values
