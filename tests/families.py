"""A tiny config of each family, spelt as its real checkpoints spell theirs.

The names and shapes of their tensors are what transformers saves, and are recorded in fixtures.
"""

import json
from pathlib import Path

import numpy as np

from tests import tiny

BASE = tiny.BASE
IDS = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
GPT = IDS | {"n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": 512}
GEMMA = BASE | {"head_dim": 16, "query_pre_attn_scalar": 20, "sliding_window": 37}
OPT = IDS | {"model_type": "opt", "hidden_size": 72, "ffn_dim": 100, "num_hidden_layers": 2}
OPT |= {"num_attention_heads": 6, "max_position_embeddings": 512}
T5 = IDS | {"model_type": "t5", "d_model": 72, "d_ff": 100, "d_kv": 16, "num_heads": 3}
T5 |= {"num_layers": 2, "decoder_start_token_id": 0}
QWEN35 = BASE | {"model_type": "qwen3_5_text", "head_dim": 32, "linear_conv_kernel_dim": 4}
QWEN35 |= {"linear_num_key_heads": 2, "linear_key_head_dim": 12}
QWEN35 |= {"linear_num_value_heads": 6, "linear_value_head_dim": 20}
QWEN35 |= {"rms_norm_eps": 1e-3}  # or the norm of a head that reads next to nothing magnifies noise
FACTORS = {"short_factor": [1, 1.1, 1.5, 1.2, 2, 1.3], "long_factor": [1.2, 2, 3, 5, 7, 8]}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
QWEN35_MOE = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 28}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LATENT = BASE | {"num_key_value_heads": 6, "kv_lora_rank": 40, "q_lora_rank": 24, "v_head_dim": 10}
LATENT |= {"qk_nope_head_dim": 14, "qk_rope_head_dim": 8, "moe_intermediate_size": 20}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
GEMMA4 = BASE | {
    "model_type": "gemma4_text",
    "pad_token_id": 0,
    "head_dim": 16,
    "global_head_dim": 32,
}
GEMMA4 |= {"sliding_window": 37, "final_logit_softcapping": 4.0, "vocab_size_per_layer_input": 300}
MAMBA = BASE | {"model_type": "nemotron_h", "head_dim": 16, "layer_norm_epsilon": 1e-3}
MAMBA |= {"mamba_num_heads": 8, "mamba_head_dim": 24, "ssm_state_size": 12, "n_groups": 2}
NEMOTRON = MAMBA | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 28, "routed_scaling_factor": 1.5}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "head_dim": 8, "patch_size": 2}
QWEN_VISION = {"depth": 1, "num_heads": 1, "patch_size": 2, "num_position_embeddings": 4}
QWEN_VISION |= {"hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 72}
CONFIGS = {
    **tiny.CONFIGS,
    "llama-dynamic-rope": BASE
    | {"max_position_embeddings": 60, "rope_scaling": {"type": "dynamic", "factor": 8.0}},
    "mistral": BASE | {"model_type": "mistral", "sliding_window": 37, "head_dim": 16},
    "qwen2": BASE
    | {"model_type": "qwen2", "tie_word_embeddings": True, "max_window_layers": 1}
    | {"use_sliding_window": True, "sliding_window": 37}
    | {"rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}},
    "qwen3": BASE
    | {"model_type": "qwen3", "head_dim": 32, "sliding_window": 37, "max_window_layers": 0}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 900.0, "factor": 6.0}
        | {"original_max_position_embeddings": 90, "beta_fast": 8.0, "truncate": False}
        | {"mscale": 1.4, "mscale_all_dim": 0.6}
    },
    "hunyuan_v1_dense": BASE
    | {"model_type": "hunyuan_v1_dense", "head_dim": 16, "use_qk_norm": True, "use_cla": False}
    | {"rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
    "smollm3": BASE
    | {"model_type": "smollm3", "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 37},
    "phi3": BASE
    | {"model_type": "phi3", "hidden_size": 96, "partial_rotary_factor": 0.75}
    | {"original_max_position_embeddings": 60, "rope_scaling": {"type": "longrope", **FACTORS}}
    | {"sliding_window": 100},
    "gemma2": GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA
    | {"model_type": "gemma3_text", "layer_types": ["full_attention", "sliding_attention"]}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 7000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 80.0},
        }
    },
    "gemma3": {
        "model_type": "gemma3",
        "eos_token_id": [1],
        "mm_tokens_per_image": 1,
        "text_config": GEMMA
        | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_local_base_freq": 500}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False}
        | {"hidden_size": 8, "intermediate_size": 8, "image_size": 4, "patch_size": 4}
        | {"num_hidden_layers": 1, "num_attention_heads": 1},
    },
    "gpt2": GPT | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gptj": GPT | {"model_type": "gptj", "rotary_dim": 8, "n_inner": None},
    "opt": OPT,
    "opt-350m": OPT
    | {"word_embed_proj_dim": 40, "do_layer_norm_before": False}
    | {"activation_function": "gelu", "enable_bias": False},
    "bloom": IDS | {"model_type": "bloom", "n_embed": 72, "n_layer": 2, "num_attention_heads": 6},
    "mixtral": BASE | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": None},
    "qwen3_moe": BASE
    | {"model_type": "qwen3_moe", "num_experts": 9, "num_experts_per_tok": 3, "head_dim": 16}
    | {"moe_intermediate_size": 20, "mlp_only_layers": [0]},
    "lfm2": BASE
    | {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True}
    | {"block_ff_dim": 130, "block_multiple_of": 16, "norm_eps": 1e-5},
    "lfm2.5": BASE
    | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "conv_L_cache": 4}
    | {"block_auto_adjust_ff_dim": False, "tie_embedding": False},
    "qwen3_5_text": QWEN35
    | {"num_hidden_layers": 4, "full_attention_interval": 3, "rope_theta": 900.0},
    "qwen3_5": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": QWEN35
        | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
        | {"tie_word_embeddings": True, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
        | {
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}
            | {"partial_rotary_factor": 0.5, "mrope_interleaved": True, "mrope_section": [3, 3, 2]}
        },
        "vision_config": {"model_type": "qwen3_5"} | QWEN_VISION,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": QWEN35_MOE
        | {"model_type": "qwen3_5_moe_text", "layer_types": ["linear_attention", "full_attention"]}
        | {"mtp_num_hidden_layers": 1},
        "vision_config": {"model_type": "qwen3_5_moe"} | QWEN_VISION,
    },
    "qwen3_next": QWEN35_MOE
    | {"model_type": "qwen3_next", "num_hidden_layers": 3, "full_attention_interval": 2}
    | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": BASE
        | {"model_type": "qwen3_vl_text", "head_dim": 16, "rope_theta": 900.0}
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [3, 3, 2]}},
        "vision_config": {"model_type": "qwen3_vl", "deepstack_visual_indexes": []} | QWEN_VISION,
    },
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 12},
    "gemma4": {
        "model_type": "gemma4",
        "text_config": GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
        | {"moe_intermediate_size": 20},
        "vision_config": VISION | {"num_key_value_heads": 1, "position_embedding_size": 4},
    },
    "gpt_oss": BASE
    | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 37, "intermediate_size": 36}
    | {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_scaling": YARN | {"truncate": False},
    },
    "mistral3": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": BASE
        | {"model_type": "ministral3", "head_dim": 16}
        | {
            "rope_parameters": YARN
            | {
                "rope_theta": 900.0,
                "llama_4_scaling_beta": 0.3,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            }
        },
        "vision_config": VISION | {"model_type": "pixtral", "image_size": 4},
    },
    "deepseek_v3": LATENT
    | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "kimi_k2": LATENT
    | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
    | {"q_lora_rank": None, "rope_interleave": False, "num_nextn_predict_layers": 0},
    "glm4_moe_lite": LATENT | {"model_type": "glm4_moe_lite", "attention_bias": True},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*ME", "num_hidden_layers": 4},
    "nemotron_h-dense": MAMBA | {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3},
    "nemotron_h-latent": NEMOTRON
    | {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3}
    | {"moe_latent_size": 24, "n_group": 2, "use_bias": True, "use_conv_bias": False},
    "olmo3": BASE
    | {"model_type": "olmo3", "layer_types": ["sliding_attention", "full_attention"]}
    | {"sliding_window": 37, "rope_theta": 500_000, "rope_scaling": YARN | {"rope_type": "yarn"}},
    "granite": BASE
    | {"model_type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.2}
    | {"residual_multiplier": 0.6, "logits_scaling": 1.7},
    "lfm2_moe": BASE
    | EXPERTS
    | {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention", "conv"]}
    | {"num_hidden_layers": 3, "num_dense_layers": 1, "routed_scaling_factor": 1.3},
    "t5": T5 | {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 30},
    "flan-t5": T5
    | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    | {"num_layers": 3, "num_decoder_layers": 2},
}
DIFFERENTIATED = ["gemma2", "qwen3_moe", "lfm2", "qwen3_5_text", "flan-t5"]
DIFFERENTIATED += ["gemma4_text", "gemma4", "gpt_oss", "deepseek_v3", "nemotron_h", "qwen3_next"]
WITH_MTP = ["deepseek_v3", "glm4_moe_lite", "qwen3_5_text", "qwen3_5_moe", "qwen3_next"]
LOOPING = ("qwen3_5", "qwen3_next", "nemotron_h")
WITHOUT_LOOPS = [name for name in CONFIGS if not name.startswith(LOOPING)]  # as `metal` needs
ENCODED = 140  # of the tokens, for an encoder-decoder
# One prompt grows past the original RoPE range of 60, and one starts beyond it.
PROMPTS = [tiny.TOKENS[:50], tiny.TOKENS[:131], tiny.TOKENS[200:203]]


def tokens(name):
    """Those whose logits are recorded."""
    if "t5" not in name:
        return tiny.TOKENS
    return [*tiny.TOKENS[:ENCODED], 0, *tiny.TOKENS[ENCODED + 1 :]]


def positions(name):
    return [ENCODED + p for p in (0, 1, 3, 4, 40, 116, 159)] if "t5" in name else tiny.POSITIONS


def weights(shapes):
    """Norms and biases are as random as the rest."""
    rng, tensors = np.random.RandomState(0), {}
    is_qwen35 = any(name.endswith("linear_attn.A_log") for name in shapes)
    for name, shape in sorted(shapes.items()):
        is_gain = len(shape) == 1 and name.endswith(("weight", "scale", "scalar"))
        if is_qwen35 and "linear_attn" not in name:  # these norms add 1 to what they store
            is_gain = False
        size = 0.05 if name.endswith(".q.weight") else 0.2  # T5 does not scale its scores
        if "linear_attn" in name and "proj" in name:  # four layers of these magnify any rounding
            size = 0.1
        if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's clamps bind
            size = 4
        if name.endswith("experts.down_proj") and shape[1] < shape[2]:  # and its sums stay moderate
            size = 0.02
        tensors[name] = (size * rng.standard_normal(shape) + is_gain).astype(np.float32)
        if name.endswith("A_log"):  # heads that remember from a thousand tokens down to one
            tensors[name] += np.linspace(-7, 0, shape[0], dtype=np.float32)
    return tensors


def recorded(name):
    return json.loads((Path(__file__).parent / "fixtures" / "families.json").read_text())[name]


def write_checkpoint(folder, name, shapes=None):
    tensors = weights(shapes or recorded(name)["shapes"])
    return tiny.write_checkpoint(folder, CONFIGS[name], tensors)


def mtp_shapes(name, shapes):
    """An MTP head's, under their published names. Its layer is like the model's last to attend."""
    last = max(key for key in shapes if ".self_attn." in key).partition("self_attn.")[0]
    if name.startswith("qwen"):
        head, layer = "mtp.", "mtp.layers.0."
        mixer, *norms = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    else:
        head = layer = f"model.layers.{CONFIGS[name]['num_hidden_layers']}."
        mixer, *norms = "eh_proj", "enorm", "hnorm", "shared_head.norm"
    own = {key.replace(last, layer): shapes[key] for key in shapes if key.startswith(last)}
    own |= {f"{head}{norm}.weight": (72,) for norm in norms}
    return own | {f"{head}{mixer}.weight": (72, 144)}


def write_with_mtp(folder, name, shapes=None):
    shapes = shapes or recorded(name)["shapes"]
    tensors = weights(mtp_shapes(name, shapes)) | weights(shapes)
    return tiny.write_checkpoint(folder, CONFIGS[name], tensors)
