"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention, experts or an MLP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import flax.linen as nn
import jax

from jaxllm.cache.specs import CacheSpec, Stateless
from jaxllm.errors import JaxllmError
from jaxllm.layers.config import Config, Count, Fields, LayerSpec, Size
from jaxllm.layers.context import State, Step
from jaxllm.layers.layer import Layer
from jaxllm.layers.mixers.mamba import Mamba, MambaConfig
from jaxllm.layers.moe import SigmoidExpertsConfig
from jaxllm.layers.norm import Norm
from jaxllm.models.decoder import Decoder
from jaxllm.models.tensor_mapping import TensorMapping

# The other spellings of a layer's type: in `hybrid_override_pattern`, and in older lists.
TYPES = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}
TYPES |= {"mamba": "linear_attention", "attention": "full_attention"}
NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])


@dataclass(frozen=True, kw_only=True)
class NemotronConfig(MambaConfig, SigmoidExpertsConfig):
    ROTARY = None
    ALIASES = {
        "layer_norm_epsilon": "rms_norm_eps",
        "mlp_hidden_act": "hidden_act",
        "n_routed_experts": "num_experts",
        "attention_head_dim": "head_dim",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
    }
    ONLY = {
        **{"mamba_hidden_act": ("silu",), "attention_bias": (False,), "sliding_window": ()},
        **dict.fromkeys(("time_step_limit", "mamba_dt_limit"), NO_LIMIT),
    }
    UNUSED_TENSORS = (*Config.UNUSED_TENSORS, r"^mtp\.")

    layer_types: tuple[Literal["linear_attention", "full_attention", "moe", "mlp"], ...]
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    hidden_act: str = "relu2"
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Size | None = None

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        keys = "layers_block_type", "layer_types", "hybrid_override_pattern"
        listed = next((given[key] for key in keys if isinstance(given.get(key), list | str)), "")
        types = [TYPES.get(str(name), name) for name in listed]
        if "full_attention" not in types:
            raise JaxllmError(f"config.json's {keys[0]} or {keys[2]} has no attention layer")
        return super().complete(given) | {"layer_types": types, "num_hidden_layers": len(types)}

    def has_experts(self, index: int) -> bool:
        return self.layer_types[index] == "moe"

    def kind(self, index: int) -> LayerSpec:
        return replace(super().kind(index), variant=self.layer_types[index])

    @property
    def gated(self) -> bool:
        return False

    @property
    def expert_width(self) -> int | None:
        return self.moe_latent_size

    @property
    def shared_size(self) -> int:
        return self.moe_shared_expert_intermediate_size


class NemotronLayer(Layer):
    config: NemotronConfig

    @nn.compact
    def __call__(self, x: jax.Array, state: State, step: Step) -> tuple[jax.Array, State]:
        y = Norm(self.config, name="input_layernorm")(x, step, terms=[x])
        if self.kind.variant in ("moe", "mlp"):
            return step.add_fed_forward(x, self.feed_forward()(y, step)), state
        attends = self.kind.variant == "full_attention"
        y, state = (self.mixer() if attends else Mamba(self.config, name="mamba"))(y, state, step)
        return step.add_mixed(x, y), state

    @nn.nowrap
    def keeps(self) -> CacheSpec:
        if self.kind.variant == "full_attention":
            return super().keeps()
        return self.config.mamba_state if self.kind.variant == "linear_attention" else Stateless()


class Model(Decoder):
    CONFIG = NemotronConfig
    LAYER = NemotronLayer
    RECURRENT_OPS = ("causal_conv", "selective_scan")
    PREFIXES = ("backbone.", "model.")
    RENAMES = {
        "^embed_tokens": "embeddings",
        "^norm": "norm_f",
        "input_layernorm": "norm",
        r"\.(self_attn|mamba|mlp)\.": ".mixer.",
        "_conv_bias": "_conv.bias",
        r"\.gain$": ".norm.weight",
        "choice_bias": "gate.e_score_correction_bias",
    }

    config: NemotronConfig

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        c, mapping = self.config, super().stored(path)
        mapping = replace(mapping, depthwise=path[-2].endswith("_conv"))
        mapping = mapping.fused("conv1d", {f"{x}_conv": n for x, n in c.convolved_sizes.items()})
        return mapping.fused("in_proj", {f"{x}_proj": n for x, n in c.mamba_inputs.items()})
