"""Finds each of a model's parameters among the tensors that llama.cpp's converter writes."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from flax import traverse_util

from jaxllm.checkpoint.gguf.architectures import ROPE_FACTORS, Architecture
from jaxllm.checkpoint.gguf.rearranged import Floats, Indices, Rearranged
from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder, ParamPath
from jaxllm.models.tensor_mapping import TensorMapping

# A decoder's tensors, each with the module whose weight and bias it holds. Modules with a space
# between them are joined in that order, if the model has them. The first tensor that exists counts.
MODULES = [
    ("token_embd", "embed_tokens"),
    ("output", "lm_head"),
    ("output_norm", "norm"),
    ("token_embd_norm", "norm"),
    ("attn_norm", "input_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("attn_q", "self_attn.q_proj self_attn.gate_proj"),
    *((f"attn_{x}", f"self_attn.{x}_proj") for x in ("k", "v", "q_a", "q_b", "k_b", "v_b")),
    *((f"attn_{x}_norm", f"self_attn.{x}_norm") for x in "qk"),
    *((f"attn_{x}_norm", f"self_attn.{x}_layernorm") for x in ("q_a", "kv_a")),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_output", "self_attn.o_proj"),
    *(
        entry
        for x in ("gate", "up", "down")
        for entry in (
            (f"ffn_{x}", f"mlp.{x}_proj"),
            (f"ffn_{x}_shexp", f"mlp.shared_experts.{x}_proj"),
            (f"ffn_{x}_exps", f"mlp.experts_{x} experts_{x}"),
        )
    ),
    ("ffn_gate_up_exps", "mlp.experts_gate mlp.experts_up experts_gate experts_up"),
    ("ffn_gate_inp", "mlp.gate router"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_latent_down", "mlp.fc1_latent_proj"),
    ("ffn_latent_up", "mlp.fc2_latent_proj"),
    ("attn_qkv", "linear_attn.q_proj linear_attn.k_proj linear_attn.v_proj"),
    ("attn_gate", "linear_attn.z_proj"),
    ("attn_qkv_gate", " ".join(f"linear_attn.{x}_proj" for x in "qkvz")),
    ("ssm_in", " ".join(f"linear_attn.{x}_proj" for x in "qkvz")),
    ("ssm_alpha", "linear_attn.a_proj"),
    ("ssm_beta", "linear_attn.b_proj"),
    ("ssm_beta_alpha", "linear_attn.b_proj linear_attn.a_proj"),
    ("ssm_ba", "linear_attn.b_proj linear_attn.a_proj"),
    ("ssm_conv1d", "linear_attn.q_conv linear_attn.k_conv linear_attn.v_conv"),
    ("ssm_in", "mamba.z_proj mamba.x_proj mamba.b_proj mamba.c_proj mamba.dt_proj"),
    ("ssm_conv1d", "mamba.x_conv mamba.b_conv mamba.c_conv"),
    ("ssm_out", "linear_attn.out_proj mamba.out_proj"),
    ("shortconv.in_proj", "conv.b_proj conv.c_proj conv.x_proj"),
    ("shortconv.conv", "conv.taps"),
    ("shortconv.out_proj", "conv.o_proj"),
    ("per_layer_token_embd", "embed_tokens_per_layer"),
    ("per_layer_model_proj", "per_layer_model_projection"),
    ("per_layer_proj_norm", "per_layer_projection_norm"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("post_ffw_norm_1", "post_mlp_layernorm"),
    ("pre_ffw_norm_2", "pre_experts_layernorm"),
    ("post_ffw_norm_2", "post_experts_layernorm"),
]
# The same for whole names: those above, and the parameters that are no module's weight or bias.
NAMES = [
    *(
        (f"{tensor}.{leaf}", [f"{module}.{leaf}" for module in modules.split()])
        for tensor, modules in MODULES
        for leaf in ("weight", "bias")
    ),
    ("attn_sinks.weight", ["self_attn.sinks"]),
    ("exp_probs_b.bias", ["mlp.choice_bias"]),
    ("ssm_a", ["linear_attn.A_log", "mamba.A_log"]),
    ("ssm_d", ["mamba.D"]),
    ("ssm_dt.bias", ["linear_attn.dt_bias", "mamba.dt_bias"]),
    ("ssm_norm.weight", ["linear_attn.gain", "mamba.gain"]),
    ("ssm_conv1d.bias", ["mamba.x_conv_bias", "mamba.b_conv_bias", "mamba.c_conv_bias"]),
    ("shortconv.conv.bias", ["conv.bias"]),
    ("layer_output_scale.weight", ["layer_scalar"]),
    ("ffn_gate_inp.scale", ["router_norm.weight"]),
    ("ffn_down_exps.scale", ["per_expert_scale"]),
]
UNUSED = {ROPE_FACTORS, "dec.blk.0.cross_attn_rel_b.weight"}  # T5 never reads the second
PAIRED = re.compile(r"\.attn_[qk]\.")
VALUE_HEADS = re.compile(r"linear_attn\.([vzab]_proj|v_conv|A_log|dt_bias)")


class Layout:
    """Error messages begin with `name`."""

    def __init__(
        self, name: str, tensors: Mapping[str, GgufTensor], kind: Architecture, model: Decoder
    ) -> None:
        self._name, self._tensors, self._kind, self._model = name, tensors, kind, model
        self._config: Any = model.config
        leaves = traverse_util.flatten_dict(model.param_shapes())
        self._shapes: dict[ParamPath, tuple[int, ...]] = {p: x.shape for p, x in leaves.items()}

    def find_all(self) -> dict[ParamPath, GgufTensor]:
        is_t5 = self._kind.model_type == "t5"
        found = self._find_t5() if is_t5 else {path: self._find(path) for path in self._shapes}
        # Variants share an architecture's name, and would give wrong results without theirs.
        others = self._tensors.keys() - {tensor.name for tensor in found.values()} - UNUSED
        if others := {name for name in others if not self._is_unused(name)}:
            raise JaxllmError(
                f"{self._name} has the tensor {min(others):.100}, which a "
                f"{self._kind.model_type} model has no place for"
            )
        return found

    def _is_unused(self, name: str) -> bool:
        """An MTP head's tensors are, and the keys and values of a layer that shares another's."""
        if not (layer := re.match(r"blk\.(\d{1,9})\.(attn_[kv][._])?", name)):
            return False
        if (index := int(layer[1])) < self._config.num_hidden_layers:
            return bool(layer[2]) and self._config.kind(index).shares is not None
        return f"blk.{index}.nextn.enorm.weight" in self._tensors

    def _find_t5(self) -> dict[ParamPath, GgufTensor]:
        numbers = (int(n) for path in self._shapes for n in re.findall(r"\d+", "".join(path)))
        names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, 1 + max(numbers)), {}
        for path, shape in self._shapes.items():
            own = self._model.stored(path).name
            found[path] = self._tensor(names.get_name(own, (".weight",)) or own, shape)
        return found

    def _find(self, path: ParamPath) -> GgufTensor:
        layer = path[:1] if path[0].startswith("layers_") else ()
        own, shape = ".".join(path[len(layer) :]), self._shapes[path]
        prefix = f"blk.{layer[0].removeprefix('layers_')}." if layer else ""
        choices = [(prefix + name, members) for name, members in NAMES if own in members]
        name, members = next((x for x in choices if x[0] in self._tensors), choices[0])

        paths = ((*layer, *member.split(".")) for member in members)
        parts = {part: self._stored_shape(part) for part in paths if part in self._shapes}
        axis = max(len(shape) - 2, 0)
        sizes = [part[axis] for part in parts.values()]
        whole = (*parts[path][:axis], sum(sizes), *parts[path][axis + 1 :])
        tensor, rows, columns = self._tensor(name, whole), None, None
        if len(parts) > 1:
            index, groups = list(parts).index(path), self._groups(name, own)
            joined = TensorMapping(name, parts=tuple(sizes), part=index, groups=groups)
            rows = joined.own_rows(np.arange(sum(sizes))).ravel()
        if self._kind.paired and PAIRED.search(name):
            tensor = replace(tensor, paired=self._config.head_size)
        if self._kind.tiled and VALUE_HEADS.match(own):
            order = self._untiling(parts[path][0])
            rows = order if rows is None else rows[order]
        if self._kind.tiled and own == "linear_attn.out_proj.weight":
            columns = self._untiling(shape[1])
        restore = self._restoring(path, name)
        return Rearranged.of(tensor, shape, rows=rows, columns=columns, restore=restore)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise JaxllmError(f"{self._name} has no tensor {name}")
        size = math.prod(shape)
        # The converter gives some vectors the shape that its operations broadcast from.
        if max(shape) == size == math.prod(tensor.shape) and not tensor.format:
            return replace(tensor, shape=shape)
        if tensor.shape != shape:
            raise JaxllmError(
                f"{self._name}: tensor {name} has shape {tensor.shape}; expected {shape}"
            )
        return tensor

    def _stored_shape(self, path: ParamPath) -> tuple[int, ...]:
        return self._shapes[path][:: -1 if self._is_taps(path) else 1]

    def _is_taps(self, path: ParamPath) -> bool:
        return self._model.stored(path).depthwise

    def _groups(self, name: str, own: str) -> int:
        """Some joined tensors have one head's rows of each part, and then the next head's."""
        if own.startswith("linear_attn") and re.search(r"\.ssm_(in|ba)\.", name):
            return int(self._config.linear_num_key_heads)
        return self._config.num_attention_heads if ".attn_q." in name else 1

    def _untiling(self, size: int) -> Indices:
        """The order that brings each key head's value heads together again."""
        keys, values = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        return np.arange(size).reshape(values // keys, keys, -1).swapaxes(0, 1).ravel()

    def _restoring(self, path: ParamPath, name: str) -> Callable[[Floats], Floats] | None:
        if self._is_taps(path):
            return np.transpose
        if path[-1] == "A_log":
            return lambda stored: np.log(-stored)
        if self._config.NORM == "rms+1" and name.endswith("norm.weight") and path[-1] != "gain":
            return lambda stored: stored - 1
        return None
