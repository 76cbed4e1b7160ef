"""RMSNorm and LayerNorm."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.layers.config import Config
from jaxllm.layers.context import Step
from jaxllm.layers.linear import parameter


class Norm(nn.Module):
    """The norm that the family's `Config.NORM` names.

    With a `width`, each part of a row of that width, such as a head, is normalised by itself.
    """

    config: Config
    width: int | None = None
    eps: float | None = None  # in place of the config's

    @nn.compact
    def __call__(self, x: jax.Array, step: Step, terms: Sequence[jax.Array] = ()) -> jax.Array:
        """A norm that only projections read can be faster if it gets the `terms` that x adds up."""
        c, shape = self.config, (self.width or x.shape[1],)
        neutral = nn.initializers.zeros if c.NORM == "rms+1" else nn.initializers.ones
        gain = parameter(self, "weight", neutral, shape)
        bias = parameter(self, "bias", nn.initializers.zeros, shape) if c.NORM == "layer" else None
        if c.NORM == "rms+1":
            gain = 1 + gain.astype(jnp.float32)
        settings = gain, bias, self.eps or c.rms_norm_eps, step.live
        if terms and step.weight_dtype is not None:
            return step.backend.branch_norm(x, terms, *settings, step.weight_dtype)
        return step.backend.norm(x, *settings)


def unit_norm(x: jax.Array, width: int, eps: float, step: Step) -> jax.Array:
    """RMSNorm with no gain, of each part of a row of that width."""
    return step.backend.norm(x, jnp.ones(width, jnp.float32), None, eps, step.live)
