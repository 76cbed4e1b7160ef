"""One layer of a model: a mixer, such as attention, and then a feed-forward branch.

In every family, modules and parameters have the names that they have in Llama's checkpoints.
"""

import flax.linen as nn
import jax

from jaxllm.cache.specs import CacheSpec, FullAttention, SharedWith, SlidingWindow
from jaxllm.layers.config import Config, LayerSpec
from jaxllm.layers.context import State, Step
from jaxllm.layers.mixers.attention import SelfAttention
from jaxllm.layers.mlp import MLP
from jaxllm.layers.moe import ExpertsConfig, MixtureOfExperts
from jaxllm.layers.norm import Norm


class Layer(nn.Module):
    """The usual layer, in which each branch reads a normalised input."""

    config: Config
    kind: LayerSpec

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y = Norm(self.config, name="input_layernorm")(x, step, terms=[x])
        y, state = self.mixer()(y, state, step)
        x, terms = step.add_mixed(x, y), [x, y]
        y = Norm(self.config, name="post_attention_layernorm")(x, step, terms)
        return step.add_fed_forward(x, self.feed_forward()(y, step)), state

    @nn.nowrap
    def mixer(self) -> nn.Module:
        return SelfAttention(self.config, self.kind, name="self_attn")

    @nn.nowrap
    def feed_forward(self) -> nn.Module:
        if self.kind.has_experts:
            assert isinstance(self.config, ExpertsConfig)
            return MixtureOfExperts(self.config, name="mlp")
        return MLP(self.config, name="mlp")

    @nn.nowrap
    def keeps(self) -> CacheSpec:
        """Returns what the layer keeps in the cache, in the sizes of the unsharded model."""
        if self.kind.shares is not None:
            return SharedWith(self.kind.shares)
        heads, window = (self.config.kv_heads, self.config.head_size), self.kind.attention.window
        return SlidingWindow(*heads, window) if window else FullAttention(*heads)
