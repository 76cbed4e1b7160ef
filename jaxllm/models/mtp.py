"""A multi-token prediction (MTP) head: one more layer, which predicts the token after the next.

At each position it reads the model's hidden state there, and the token that followed.
"""

import functools
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.layers.context import Step
from jaxllm.layers.contexts.paged import Paged
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import Norm
from jaxllm.models.decoder import Decoder

BORROWED = ("embed_tokens", "lm_head")  # the parameters that it shares with its model


class MtpHead(Decoder):
    """`mtp_head` combines this class with a family."""

    @nn.nowrap
    def layers(self) -> list[Layer]:
        assert self.config.mtp_layer
        return [self.LAYER(self.config, self.config.mtp_layer, parent=None)]

    def touch_tower(self) -> None:
        """Only the model has the tower. The head needs its config for M-RoPE."""

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        assert isinstance(step.context, Paged)
        c, x = self.config, super().embed(tokens, positions, step)
        hidden = x if self.is_initializing() else step.context.batch.hidden
        assert hidden is not None
        both = Norm(c, name="enorm")(x, step), Norm(c, name="hnorm")(hidden, step)
        mixer = Linear(2 * c.hidden_size, c.hidden_size, name="eh_proj")
        return mixer(jnp.concatenate(both, axis=1), step).astype(jnp.float32)

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        name = super().tensor_name(path)
        return name if path[0] in BORROWED else self.mtp_name(name)

    @nn.nowrap
    def is_unused(self, tensor: str) -> bool:
        return True  # the model itself answers for the rest of the checkpoint


def mtp_head(model: Decoder) -> MtpHead:
    """Returns the head of a model whose config has an `mtp_layer`."""
    family: Any = type(model)
    own = {field.name: getattr(model, field.name) for field in fields(model)}
    return _head_type(family)(**own)


@functools.cache
def _head_type(family: type[Decoder]) -> type[MtpHead]:
    return type("MtpHead", (MtpHead, family), {"__module__": family.__module__})
