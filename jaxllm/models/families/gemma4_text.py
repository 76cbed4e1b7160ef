"""Gemma 4: global layers with wider heads, shared keys, per-layer embeddings, and experts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.errors import JaxllmError, brief
from jaxllm.layers.config import Count, Fields, LayerSpec, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear, parameter
from jaxllm.layers.mixers.attention import SelfAttention
from jaxllm.layers.mlp import MLP
from jaxllm.layers.moe import ExpertsConfig, router_logits, run_experts
from jaxllm.layers.norm import Norm, unit_norm
from jaxllm.models.families import gemma3_text
from jaxllm.models.tensor_mapping import TensorMapping
from jaxllm.ops.backend import Choices


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(gemma3_text.Gemma3Config, ExpertsConfig):
    NORM = "rms"
    ROPE_SCALING = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    ALIASES = {**gemma3_text.Gemma3Config.ALIASES, "top_k_experts": "num_experts_per_tok"}
    ONLY = {"use_bidirectional_attention": ("vision",), "attn_logit_softcapping": ()}

    vocab_size: Size = 262_144
    sliding_window: Size | None = 512
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False  # in the global layers, the keys' projection gives the values
    num_kv_shared_layers: Count = 0  # the last layers, which read the cache of earlier ones
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Size = 262_144
    pad_token_id: Count = 0  # whose per-layer embeddings an image's tokens have
    enable_moe_block: bool = False
    moe_intermediate_size: Size | None = None

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """transformers saves the global layers' sizes in `per_layer_config`, once for each."""
        if not given.get("attention_k_eq_v"):
            given = given | {"num_global_key_value_heads": None}
        if isinstance(overrides := given.get("per_layer_config"), dict):
            own: Any = next(iter(overrides.values()), {})
            known = isinstance(own, dict) and own.keys() <= {"head_dim", "num_key_value_heads"}
            if not known or any(other != own for other in overrides.values()):
                raise JaxllmError(
                    f"config.json's per_layer_config {brief(overrides)} is not supported"
                )
            given = given | {
                "global_head_dim": own.get("head_dim", given.get("head_dim", cls.head_dim)),
                "num_global_key_value_heads": own.get("num_key_value_heads"),
            }
        return super().complete(given)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_attention_heads % (self.num_global_key_value_heads or 1):
            raise ValueError("num_attention_heads is no multiple of num_global_key_value_heads")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")

    def is_local(self, index: int) -> bool:
        return index < self.num_hidden_layers - 1 and super().is_local(index)

    def has_experts(self, index: int) -> bool:
        return self.enable_moe_block

    def kind(self, index: int) -> LayerSpec:
        kind, is_local = super().kind(index), self.is_local(index)
        kind = replace(kind, attention=replace(kind.attention, scale=1))
        kind = replace(kind, variant="" if is_local else "global")
        if index < (first := self.num_hidden_layers - self.num_kv_shared_layers):
            return kind
        if not (alike := [i for i in range(first) if self.is_local(i) == is_local]):
            raise ValueError(f"num_kv_shared_layers leaves layer {index} no keys to share")
        return replace(kind, shares=alike[-1])

    def of_layer(self, kind: LayerSpec) -> Self:
        own: Fields = {}
        if kind.variant:
            own["head_dim"] = self.global_head_dim
            own["num_key_value_heads"] = self.num_global_key_value_heads or self.kv_heads
        if kind.shares is not None and self.use_double_wide_mlp:
            own["intermediate_size"] = 2 * self.inner_size
        return replace(self, **own) if own else self

    def is_unused(self, tensor: str) -> bool:
        """A layer that shares keys and values may still have the weights for its own."""
        layer = re.search(r"\blayers\.(\d{1,9})\.self_attn\.[kv]_(proj|norm)\.", tensor)
        is_shared = layer and int(layer[1]) >= self.num_hidden_layers - self.num_kv_shared_layers
        return bool(is_shared) or super().is_unused(tensor)

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.inner_size


class Gemma4Attention(SelfAttention):
    config: Gemma4Config

    @nn.nowrap
    def project(self, x: jax.Array, step: Step, layers: list[Linear]) -> list[Any]:
        c = self.config
        if self.kind.shares is not None:
            return [*super().project(x, step, layers[:1]), None, None]
        keys_are_values = c.attention_k_eq_v and self.kind.variant
        q, *kv = super().project(x, step, layers[:2] if keys_are_values else layers)
        return [q, kv[0], unit_norm(kv[-1], c.head_size, c.rms_norm_eps, step)]


class Gemma4Layer(Layer):
    config: Gemma4Config

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        c = self.config
        y = Norm(c, name="input_layernorm")(x, step, terms=[x])
        y, state = Gemma4Attention(c, self.kind, name="self_attn")(y, state, step)
        y = Norm(c, name="post_attention_layernorm")(y, step)
        x, terms = step.add_mixed(x, y), [x, y]
        y = MLP(c, name="mlp")(Norm(c, name="pre_feedforward_layernorm")(x, step, terms), step)
        if self.kind.has_experts:
            y = step.add(Norm(c, name="post_mlp_layernorm")(y, step), self._experts(x, step))
        x = step.add_fed_forward(x, Norm(c, name="post_feedforward_layernorm")(y, step))
        if size := c.hidden_size_per_layer_input:
            gate = Linear(c.hidden_size, size, name="per_layer_input_gate")(x, step)
            y = step.backend.activate(c.activation, gate, step.layer_input, step.live)
            y = Linear(size, c.hidden_size, name="per_layer_projection")(y, step)
            x = step.add(x, Norm(c, name="post_per_layer_input_norm")(y, step))
        return x * parameter(self, "layer_scalar", nn.initializers.ones, (1,)), state

    @nn.nowrap
    def _experts(self, x: jax.Array, step: Step) -> jax.Array:
        """The experts stand beside the MLP. They and their router each normalise the input."""
        c = self.config
        logits = router_logits(Norm(c, name="router_norm")(x, step), c.num_experts, step, "router")
        experts, shares = step.backend.route(
            logits * c.hidden_size**-0.5, None, c.routing, step.live
        )
        scales = parameter(self, "per_expert_scale", nn.initializers.ones, (c.num_experts,))
        choices = Choices(experts, shares * jnp.asarray(scales)[experts])
        y = run_experts(c, Norm(c, name="pre_experts_layernorm")(x, step), choices, step)
        return Norm(c, name="post_experts_layernorm")(y, step)


class Model(gemma3_text.Model):
    CONFIG = Gemma4Config
    LAYER = Gemma4Layer
    RENAMES = {
        "post_mlp_layernorm": "post_feedforward_layernorm_1",
        "(pre|post)_experts_layernorm": r"\1_feedforward_layernorm_2",
        r"router\.weight": "router.proj.weight",
        r"router_norm\.weight": "router.scale",
        "per_expert_scale": "router.per_expert_scale",
    }

    config: Gemma4Config

    def layer_inputs(
        self, tokens: Ints, positions: Ints, x: jax.Array, step: Step
    ) -> Sequence[jax.Array] | None:
        """Each layer has a small embedding of its own, mixed with a projection of the main one."""
        c, size = self.config, self.config.hidden_size_per_layer_input
        if not size:
            return None
        if step.images is not None:
            tokens = jnp.where(step.images.rows < 0, tokens, c.pad_token_id)
        width, axes = c.num_hidden_layers * size, ("vocab", "embed")
        table = Linear(
            width,
            c.vocab_size_per_layer_input,
            False,
            axes,
            "embedding",
            name="embed_tokens_per_layer",
        )
        y = Linear(c.hidden_size, width, name="per_layer_model_projection")(x, step)
        y = Norm(c, size, name="per_layer_projection_norm")(y * c.hidden_size**-0.5, step)
        y = step.add(y, table.rows(tokens, step) * size**0.5) * 0.5**0.5
        return jnp.split(y, c.num_hidden_layers, axis=1)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mapping = super().stored(path)
        return mapping.otherwise or mapping  # its experts are always stacked
