"""Tiny checkpoints as GGUF files, laid out as llama.cpp's converter and candle lay them out."""

import re
import tarfile
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType

from tests import families, tiny

DECODER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w)_proj": r"attn_\1",
    "self_attn.": "attn_",
    r"mlp.(\w+)_proj": r"ffn_\1",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
}
OLMO_NAMES = {"attention_layernorm": "attention_norm", "feedforward_layernorm": "ffw_norm"}
T5_NAMES = {
    "shared": "token_embd",
    "lm_head": "output",
    "(..c)oder": r"\1",
    "block": "blk",
    "final_layer_norm": "output_norm",
    "relative_attention_bias": "rel_b",
    r"layer.0.layer_norm": "attn_norm",
    r"(dec.*)layer.1.layer_norm": r"\1cross_attn_norm",
    r"layer.\d.layer_norm": "ffn_norm",
    r"layer.0.SelfAttention.": "attn_",
    r"layer.1.EncDecAttention.": "cross_attn_",
    r"layer.\d.DenseReluDense.": "ffn_",
    "wi_0": "gate",
    "wi(_1)?": "up",
    "_wo": "_down",
}
KEYS = {
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size", "d_model"],
    "feed_forward_length": ["intermediate_size", "d_ff"],
    "block_count": ["num_hidden_layers", "num_layers"],
    "decoder_block_count": ["num_decoder_layers"],
    "attention.head_count": ["num_attention_heads", "num_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim", "d_kv"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps"],
    "attention.sliding_window": ["sliding_window"],
    "rope.freq_base": ["rope_theta"],
    "expert_count": ["num_local_experts"],
}
# The types that the library cannot round to, and where in a block their float16 scales start.
SCALES = {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "Q3_K": [108], "Q2_K": [80, 82]}
SCALES |= {f"IQ{name}": [0] for name in ["4_NL", "4_XS", "3_S", "3_XXS", "2_S", "2_XS", "2_XXS"]}
SCALES |= {"IQ1_S": [0], "IQ1_M": []}
# Their sizes, so that weights are near zero on average and about as large in every type.
SIZES = {"Q4_K": [2e-4, 15e-4], "Q5_K": [1e-4, 15e-4], "Q6_K": [5e-5], "Q2_K": [4e-3, 6e-3]}
SIZES |= {"IQ4_XS": [5e-5], "IQ4_NL": [1e-3], "IQ3_S": [4e-4], "IQ3_XXS": [4e-4]}


def vocabulary():
    """That of tiny.tokenizer_json()."""
    model = tiny.tokenizer_json()["model"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": list(model["vocab"])}
    keys["token_type"] = [int(TokenType.CONTROL)] * 2 + [1] * (len(model["vocab"]) - 2)
    keys |= {"merges": list(map(" ".join, model["merges"])), "add_bos_token": True}
    keys |= {"bos_token_id": 0, "eos_token_id": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def metadata(config):
    family = "llama" if config["model_type"] in ("mistral", "mixtral") else config["model_type"]
    keys = {key: config[n] for key, names in KEYS.items() for n in names if config.get(n)}
    if "expert_count" in keys:
        keys |= {"expert_used_count": 2, "rope.freq_base": 1e6}
    if "rope.freq_base" in keys:
        keys["rope.freq_base"] = float(keys["rope.freq_base"])
    if family == "t5":
        keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "attention.relative_buckets_count": 32}
    if "type" in (scaling := config.get("rope_scaling", {})):
        keys |= {"rope.scaling.type": scaling["type"], "rope.scaling.factor": scaling["factor"]}
        if original := scaling.get("original_max_position_embeddings"):
            keys["rope.scaling.original_context_length"] = original
    own = {f"{family}.{key}": value for key, value in keys.items()}
    template = {"tokenizer.chat_template": tiny.TEMPLATE}
    return {"general.architecture": family} | own | vocabulary() | template


def encode(tensor, kind):
    """Its rows as they are stored. They are random, if the library cannot round to the type."""
    if kind not in SCALES:
        return gguf.quantize(tensor, GGMLQuantizationType[kind])
    (block, size), rng = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]], np.random.RandomState()
    rng.seed(tensor.ravel()[:1].view(np.uint32))
    blocks = rng.randint(0, 256, (tensor.size // block, size), np.uint8)
    sizes = rng.uniform(0.5, 1.5, len(blocks))
    for first, own in zip(SCALES[kind], SIZES.get(kind, [1.5e-3]), strict=False):
        blocks[:, first : first + 2].view(np.float16)[:, 0] = sizes * own
    if kind == "IQ1_M":  # the last byte has the top four bits of its scale
        blocks[:, -1] = blocks[:, -1] & 15 | 16
    return blocks.reshape(*tensor.shape[:-1], -1)


def encode_all(tensors, kind):
    """Matrices get the type, if their rows are whole blocks. `kind` may be a function of a name."""
    stored = {}
    for name, tensor in tensors.items():
        own = kind(name) if callable(kind) else kind if tensor.ndim > 1 else "F32"
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[own]][0]:
            own = "F32"
        stored[name] = encode(tensor, own), GGMLQuantizationType[own]
    return stored


def dequantized(stored):
    return {name: gguf.dequantize(*pair) for name, pair in stored.items()}


def converted(config, stored):
    """With llama.cpp's names, order of rows, stacks of experts and RoPE factors."""
    family, tensors = config["model_type"], {}
    names = T5_NAMES if family == "t5" else (OLMO_NAMES if family == "olmo2" else {})
    for name, (data, kind) in stored.items():
        if family in ("llama", "mistral", "mixtral") and re.search("[qk]_proj", name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            size = len(data) // heads
            turned = [[i, i + size // 2] for i in range(len(data)) if i % size < size // 2]
            data = data[np.ravel(turned)]
        if "experts." in name:
            count = config["num_local_experts"]
            each = [re.sub(r"experts.\d+", f"experts.{index}", name) for index in range(count)]
            data, name = (
                np.stack([stored[n][0] for n in each]),
                re.sub(r"(?<=experts).\d+", "", name),
            )
        for pattern, replacement in (names | DECODER_NAMES).items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = data, kind
    if (rope := config.get("rope_scaling", {})).get("rope_type") == "llama3":
        waves = 2 * np.pi * config["rope_theta"] ** np.arange(0, 1, 2 / config["head_dim"])
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip(
            (rope["original_max_position_embeddings"] / waves - low) / (high - low), 0, 1
        )
        factors = 1 / (kept + (1 - kept) / rope["factor"])
        tensors["rope_freqs.weight"] = np.float32(factors), GGMLQuantizationType.F32
    return tensors


def write(path, keys, tensors, **options):
    """A key whose value is None is left out."""
    keys = {key: value for key, value in keys.items() if value is not None}
    writer = gguf.GGUFWriter(path, "", **options)
    writer.kv_data[0].clear()
    for key, value in keys.items():
        if isinstance(value, list | bytes):
            writer.add_array(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(path, config=tiny.BASE, stored=None, keys=None, **options):
    stored = stored or encode_all(tiny.weights(config), "F32")
    return write(path, metadata(config) | (keys or {}), converted(config, stored), **options)


# The families whose files come from llama.cpp's own script, in tests/fixtures/converted.tar.xz.
# Each has the changes to its config that make it like the published ones, as llama.cpp assumes.
ALL_EXPERTS = {"mlp_only_layers": [], "norm_topk_prob": True}
CONVERTED = {name: {} for name in ["qwen3_5_text", "qwen3_5_moe", "qwen3_vl", "gemma4_text"]}
CONVERTED |= {name: {} for name in ["gemma4", "gpt_oss", "mistral3", "glm4_moe_lite", "olmo3"]}
CONVERTED |= {name: {} for name in ["nemotron_h", "nemotron_h-dense", "nemotron_h-latent"]}
CONVERTED |= {
    "granite": {},
    "lfm2.5": {},
    "qwen3_moe": ALL_EXPERTS,
    "qwen3_next": ALL_EXPERTS,
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "deepseek_v3": {"rope_scaling": families.YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "kimi_k2": {"rope_interleave": True},
}
WITH_MTP = ["qwen3_5_moe"]


def patterned(shapes):
    """Weights that repeat after a prime number of places, so that their files compress well."""
    cycle, tensors = np.random.RandomState(0).standard_normal(251).astype(np.float32) / 4, {}
    for index, (name, shape) in enumerate(sorted(shapes.items())):
        tensors[name] = np.resize(np.roll(cycle, index), shape)
    return tensors


def write_patterned(folder, name, config=None):
    """The checkpoint that a converted file was made from."""
    shapes = families.recorded(name)["shapes"]
    if CONVERTED[name] is ALL_EXPERTS:
        second = {key: shape for key, shape in shapes.items() if ".1.mlp." in key}
        shapes = {key: shape for key, shape in shapes.items() if ".0.mlp." not in key}
        shapes |= {key.replace(".1.mlp.", ".0.mlp."): shape for key, shape in second.items()}
    if name in WITH_MTP:
        shapes |= families.mtp_shapes(name, shapes)
    config = config or families.CONFIGS[name] | CONVERTED[name]
    return tiny.write_checkpoint(folder, config, patterned(shapes))


def converted_file(folder, name):
    """It has no tokenizer, and takes the one in the folder."""
    with tarfile.open(Path(__file__).parent / "fixtures" / "converted.tar.xz") as archive:
        (file := folder / f"{name}.gguf").write_bytes(archive.extractfile(file.name).read())
    return file
