"""The fields of config.json and generation_config.json, from a GGUF file's metadata."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.checkpoint.gguf.architectures import ARCHITECTURES, ROPE_FACTORS
from jaxllm.checkpoint.gguf.header import Header
from jaxllm.checkpoint.gguf.metadata import Keys
from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.errors import JaxllmError, brief
from jaxllm.layers.config import Fields

log = logging.getLogger(__name__)

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Converters write `yarn_attn_factor` from two settings that mean different things, and llama.cpp
# reads it for none of these architectures.
YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Keys that change a model's output, with the only values that are implemented.
ONLY: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.scale": (0,),
    "rope.scaling.type": ("none", "linear", "yarn"),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}
ROPE_KEYS = {
    *("rope.freq_base", "rope.dimension_count", "rope.scale_linear"),
    *(f"rope.scaling.{key}" for key in ("factor", "finetuned", *YARN)),
    *ONLY,
}


def check_architecture(name: Any) -> None:
    if str(name) not in ARCHITECTURES:
        raise JaxllmError(
            f"its architecture {brief(name)} is not supported in GGUF files; supported: "
            f"{', '.join(ARCHITECTURES)}"
        )


def model_config(header: Header) -> Fields | None:
    """Returns the fields of config.json, or None if the file does not describe its model."""
    architecture = header.metadata.get("general.architecture")
    if header.metadata.get("general.type") == "adapter":
        raise JaxllmError("it is an adapter, not a model")
    if architecture is None:
        return None
    check_architecture(architecture)
    keys, tensors = Keys(header.metadata, architecture), header.tensors
    if "block_count" not in keys:
        return None
    if EMBEDDINGS not in tensors:
        raise JaxllmError(f"it has no tensor {EMBEDDINGS}")
    reads = ARCHITECTURES[architecture].reads
    for key in sorted(ONLY.keys() - reads):
        keys.allow(key, *ONLY[key])
    unknown = sorted(keys.keys() - ROPE_KEYS - {*reads})
    _log_ignored(keys, [key for key in unknown if key.startswith("rope.")])
    shared = {
        "vocab_size": tensors[EMBEDDINGS].shape[0],
        "tie_word_embeddings": HEAD not in tensors,
    }
    if architecture == "t5":
        return shared | _t5(keys, tensors)
    return shared | _decoder(architecture, keys, tensors)


def sampling_defaults(header: Header) -> Fields:
    given = Keys(header.metadata, "general.sampling")
    _log_ignored(given, [key for key in given if key not in SAMPLING])
    fields = {name: given[key] for key, name in SAMPLING.items() if key in given}
    return fields | {"do_sample": True} if fields else {}


def _log_ignored(keys: Keys, ignored: list[str]) -> None:
    if ignored:
        names = ", ".join(brief(keys.prefix + key) for key in ignored)
        log.warning("The GGUF file's %s is ignored", names)


def _decoder(name: str, keys: Keys, tensors: Mapping[str, GgufTensor]) -> Fields:
    architecture = ARCHITECTURES[name]
    heads, width = keys["attention.head_count"], keys["embedding_length"]
    if not (isinstance(heads, int) and isinstance(width, int) and 0 < heads <= width):
        raise JaxllmError(f"it has {brief(heads)} attention heads for a width of {brief(width)}")
    keys.setdefault("attention.key_length", width // heads)
    keys.setdefault("attention.head_count_kv", heads)
    if keys.get("expert_count"):
        keys.setdefault("feed_forward_length", 0)
    head_size = keys.size("attention.key_length")
    for key in ("attention.value_length", "rope.dimension_count"):
        if key not in architecture.reads:
            keys.allow(key, head_size)
    fields = {
        "model_type": architecture.model_type,
        "hidden_size": width,
        "intermediate_size": keys.of_layers_with("feed_forward_length"),
        "num_hidden_layers": keys.num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.of_layers_with("attention.head_count_kv"),
        "head_dim": head_size,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_theta": keys.get("rope.freq_base", 10_000.0),
        "rope_scaling": _rope_scaling(keys, tensors.get(ROPE_FACTORS)),
    }
    return fields | architecture.fields(keys, tensors, fields)


def _rope_scaling(keys: Keys, factors: GgufTensor | None) -> Fields | None:
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1
    scaled = kind != "none" and factor != 1
    if factors and scaled:
        raise JaxllmError(f"it has both {ROPE_FACTORS} and {kind} scaling, which is not supported")
    length = {"original_max_position_embeddings": keys["context_length"]}
    if factors:
        # Llama 3's scaling is stored as a divisor for each frequency, which is what LongRoPE takes.
        lists = dict.fromkeys(("short_factor", "long_factor"), factors.dequantize().tolist())
        return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0} | length | lists
    if not scaled:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        given = {name: keys.get(f"rope.scaling.{key}") for key, name in YARN.items()}
        scaling |= length | {name: value for name, value in given.items() if value is not None}
    return scaling


def _t5(keys: Keys, tensors: Mapping[str, GgufTensor]) -> Fields:
    """Returns T5's fields.

    The file does not say whether the outputs are scaled, so they are if the head is tied.
    """
    tied = HEAD not in tensors or _alike(tensors[HEAD], tensors[EMBEDDINGS])
    return {
        "model_type": "t5",
        "d_model": keys["embedding_length"],
        "d_ff": keys["feed_forward_length"],
        "d_kv": keys["attention.key_length"],
        "num_heads": keys["attention.head_count"],
        "num_layers": keys["block_count"],
        "num_decoder_layers": keys.get("decoder_block_count", keys["block_count"]),
        "layer_norm_epsilon": keys["attention.layer_norm_rms_epsilon"],
        "relative_attention_num_buckets": keys["attention.relative_buckets_count"],
        "decoder_start_token_id": keys.get("decoder_start_token_id", 0),
        "feed_forward_proj": "gated-gelu" if "enc.blk.0.ffn_gate.weight" in tensors else "relu",
        "scale_decoder_outputs": tied,
    }


def _alike(first: GgufTensor, second: GgufTensor) -> bool:
    """Whether they are copies of one matrix, perhaps in different types."""
    a, b = first.first_rows().ravel(), second.first_rows().ravel()
    a, b = a[: len(b)], b[: len(a)]
    return bool(np.linalg.norm(a - b) < np.linalg.norm(a) / 2)
