"""For each of llama.cpp's decoders, the fields of config.json that set it apart from Llama.

Where the file leaves a setting out, it gets the value that llama.cpp takes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jaxllm.checkpoint.gguf.metadata import Keys
from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.errors import JaxllmError
from jaxllm.layers.config import Fields

Tensors = Mapping[str, GgufTensor]
ROPE_FACTORS = "rope_freqs.weight"
SIGMOID = 2  # as `expert_gating_func`
EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
GROUPED_ROUTING = {
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}


def _llama(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    """llama.cpp calls Mistral and Mixtral llama."""
    window = keys.get("attention.sliding_window") or None
    if count := keys.get("expert_count"):
        experts = {"num_local_experts": count, "num_experts_per_tok": keys["expert_used_count"]}
        return experts | {"model_type": "mixtral", "sliding_window": window}
    if window or common["model_type"] == "mistral":
        return {"model_type": "mistral", "sliding_window": window}
    return {}


def _mistral3(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    if not (beta := keys.get("attention.temperature_scale")):
        return _llama(keys, tensors, common | {"model_type": "mistral"})
    rope = (common["rope_scaling"] or {}) | {"llama_4_scaling_beta": beta}
    rope["original_max_position_embeddings"] = keys["rope.scaling.original_context_length"]
    if multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1, "mscale_all_dim": multiplier}
    return {"rope_scaling": rope}


def _granite(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    keys.allow("rope.scaling.finetuned", True)  # which here says whether it has RoPE at all
    return {"attention_multiplier": common["head_dim"] ** -0.5} | keys.renamed(
        {
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        }
    )


def _olmo(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    if not keys.get("attention.sliding_window"):
        return {}
    keys.allow("rope.freq_base_swa", common["rope_theta"])
    return {"model_type": "olmo3"} | _windows(keys)


def _windows(keys: Keys) -> Fields:
    fields = {"sliding_window": keys["attention.sliding_window"]}
    pattern = keys.get("attention.sliding_window_pattern")
    if isinstance(pattern, int):  # the period, of which the last layer has no window
        pattern = [not pattern or (i + 1) % pattern for i in range(keys.num_layers)]
    if pattern:
        fields["layer_types"] = ["sliding_attention" if x else "full_attention" for x in pattern]
    return fields


def _gpt_oss(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    fields = keys.renamed(EXPERTS) | _windows(keys)
    rope = {"truncate": False} | (common["rope_scaling"] or {"rope_type": "default"})
    return fields | {"rope_scaling": rope, "intermediate_size": keys["expert_feed_forward_length"]}


def _qwen_experts(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    return keys.renamed(EXPERTS) | {"norm_topk_prob": True}


def _qwen_hybrid(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    heads = keys.size("ssm.time_step_rank")
    fields = {
        "layer_types": _layer_types(keys, tensors, {"ssm_a": "linear_attention"}),
        "partial_rotary_factor": keys.size("rope.dimension_count") / common["head_dim"],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "mtp_num_hidden_layers": 0,
    }
    if not keys.get("expert_count"):
        return fields
    shared = {"shared_expert_intermediate_size": keys["expert_shared_feed_forward_length"]}
    return fields | shared | _qwen_experts(keys, tensors, common)


def _layer_types(keys: Keys, tensors: Tensors, types: Mapping[str, str]) -> list[str]:
    """`types` has a tensor by which each type of layer is known. Any other layer attends."""
    return [
        next((types[name] for name in types if f"blk.{index}.{name}" in tensors), "full_attention")
        for index in range(keys.num_layers)
    ]


def _routing(keys: Keys) -> Fields:
    keys.allow("expert_gating_func", SIGMOID)
    usual = {"norm_topk_prob": False, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1}
    return usual | keys.renamed(EXPERTS | GROUPED_ROUTING)


def _deepseek(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    if not any("exp_probs_b" in name for name in tensors):
        raise JaxllmError("it is DeepSeek V2 (it has no exp_probs_b), which is not supported")
    turned, rope = keys.size("rope.dimension_count"), common["rope_scaling"]
    if rope and (multiplier := keys.get("rope.scaling.yarn_log_multiplier")):
        rope = rope | dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    return _routing(keys) | {
        "rope_scaling": rope,
        "head_dim": turned,
        "num_key_value_heads": common["num_attention_heads"],
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.size("attention.key_length_mla") - turned,
        "v_head_dim": keys["attention.value_length_mla"],
        "n_shared_experts": keys["expert_shared_count"],
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "num_nextn_predict_layers": 0,
    }


def _lfm2(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    keys.allow("attention.sliding_window", 0)
    fields = {
        "layer_types": _layer_types(keys, tensors, {"shortconv.conv.weight": "conv"}),
        "conv_L_cache": keys["shortconv.l_cache"],
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in tensors),
        "block_auto_adjust_ff_dim": False,
    }
    if not keys.get("expert_count"):
        return fields
    own = {"num_dense_layers": keys["leading_dense_block_count"], "norm_topk_prob": True}
    own["use_expert_bias"] = any("exp_probs_b" in name for name in tensors)
    return fields | _routing(keys) | own


def _nemotron(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    types = {"ssm_a": "mamba", "ffn_gate_inp.weight": "moe", "ffn_up.weight": "mlp"}
    heads, shapes = keys.size("ssm.time_step_rank"), {}
    for name, tensor in tensors.items():
        shapes[name.split(".", 2)[-1]] = tensor.shape
    optional = {
        "attention.layer_norm_epsilon": "rms_norm_eps",
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
    }
    return (_routing(keys) | keys.renamed(optional)) | {
        "layers_block_type": _layer_types(keys, tensors, types),
        "intermediate_size": shapes.get("ffn_up.weight", [1])[0],
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.size("ssm.inner_size") // heads,
        "ssm_state_size": keys["ssm.state_size"],
        "n_groups": keys["ssm.group_count"],
        "conv_kernel": keys["ssm.conv_kernel"],
        "use_conv_bias": "ssm_conv1d.bias" in shapes,
        "use_bias": "ssm_in.bias" in shapes,
    }


def _gemma4(keys: Keys, tensors: Tensors, common: Fields) -> Fields:
    is_local = keys.each_layer("attention.sliding_window_pattern")
    kv_heads = dict(
        zip(map(bool, is_local), keys.each_layer("attention.head_count_kv"), strict=True)
    )
    first_global = next((index for index, local in enumerate(is_local) if not local), 0)
    sizes, table = (
        keys.each_layer("feed_forward_length"),
        tensors.get("per_layer_token_embd.weight"),
    )
    if ROPE_FACTORS not in tensors:
        raise JaxllmError(f"it has no tensor {ROPE_FACTORS}")
    # The frequencies that do not turn are stored as divided by a huge number.
    share = float((tensors[ROPE_FACTORS].dequantize() == 1).mean())
    turning = {"rope_type": "proportional", "partial_rotary_factor": share}
    return (keys.renamed(EXPERTS) | _windows(keys)) | {
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": turning | {"rope_theta": common["rope_theta"]},
            "sliding_attention": {"rope_type": "default", "rope_theta": keys["rope.freq_base_swa"]},
        },
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": common["head_dim"],
        "num_key_value_heads": kv_heads.get(True, common["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads.get(False),
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else 1,
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
        "enable_moe_block": bool(keys.get("expert_count")),
    }


@dataclass(frozen=True)
class Architecture:
    model_type: str
    fields: Callable[[Keys, Tensors, Fields], Fields] = lambda keys, tensors, common: {}
    # Keys that `fields` reads, or that do not matter. Others may have only their usual values.
    reads: tuple[str, ...] = ()
    paired: bool = False  # the converter makes neighbours of the rows that RoPE turns together
    tiled: bool = False  # it lists each key head's first value head, then each one's second


_TURNED, _YARN = "rope.dimension_count", "rope.scaling.yarn_log_multiplier"
_SECTIONS, _LOCAL = "rope.dimension_sections", "rope.freq_base_swa"
ARCHITECTURES = {
    "llama": Architecture("llama", _llama, paired=True),
    "mistral": Architecture("mistral", _llama, paired=True),
    "mistral3": Architecture("ministral3", _mistral3, (_YARN,), paired=True),
    "granite": Architecture("granite", _granite, ("attention.scale",), paired=True),
    "olmo2": Architecture("olmo2", _olmo, (_LOCAL,)),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3vl": Architecture("qwen3", reads=(_SECTIONS,)),
    "qwen3moe": Architecture("qwen3_moe", _qwen_experts),
    "qwen3next": Architecture("qwen3_next", _qwen_hybrid, (_TURNED,)),
    "qwen35": Architecture("qwen3_5_text", _qwen_hybrid, (_TURNED, _SECTIONS), tiled=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen_hybrid, (_TURNED, _SECTIONS), tiled=True),
    "gemma4": Architecture("gemma4_text", _gemma4, (_LOCAL, "rope.dimension_count_swa")),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss),
    "deepseek2": Architecture("deepseek_v3", _deepseek, (_TURNED, _YARN, "attention.value_length")),
    "nemotron_h": Architecture("nemotron_h", _nemotron, (_TURNED,), paired=True),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron, (_TURNED,), paired=True),
    "lfm2": Architecture("lfm2", _lfm2),
    "lfm2moe": Architecture("lfm2_moe", _lfm2),
    "t5": Architecture("t5"),
}
