"""The fields of config.json and generation_config.json, from a GGUF file's metadata."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.checkpoint.gguf.header import Header
from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.errors import JaxllmError, brief
from jaxllm.layers.config import Fields

log = logging.getLogger(__name__)

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "olmo2", "t5")
EMBEDDINGS, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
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


class _Keys(dict[str, Any]):
    """The metadata of one architecture, without its prefix.

    Indexing a missing key raises an error for the user.
    """

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.prefix = f"{architecture}."
        for key, value in metadata.items():
            if key.startswith(self.prefix):
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                self[key.removeprefix(self.prefix)] = plain

    def __missing__(self, key: str) -> Any:
        raise JaxllmError(f"its metadata has no {self.prefix}{key}")

    def allow(self, key: str, *values: Any) -> None:
        if key in self and self[key] not in values:
            raise JaxllmError(f"{self.prefix}{key} is {brief(self[key])}, which is not supported")


def check_architecture(name: Any) -> None:
    if name not in ARCHITECTURES:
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
    keys, tensors = _Keys(header.metadata, architecture), header.tensors
    if "block_count" not in keys:
        return None
    if EMBEDDINGS not in tensors:
        raise JaxllmError(f"it has no tensor {EMBEDDINGS}")
    for key, values in ONLY.items():
        keys.allow(key, *values)
    _log_ignored(keys, [key for key in keys if key.startswith("rope.") and key not in ROPE_KEYS])
    shared = {
        "vocab_size": tensors[EMBEDDINGS].shape[0],
        "tie_word_embeddings": HEAD not in tensors,
    }
    if architecture == "t5":
        return shared | _t5(keys, tensors)
    return shared | _decoder(architecture, keys, tensors)


def sampling_defaults(header: Header) -> Fields:
    given = _Keys(header.metadata, "general.sampling")
    _log_ignored(given, [key for key in given if key not in SAMPLING])
    fields = {name: given[key] for key, name in SAMPLING.items() if key in given}
    return fields | {"do_sample": True} if fields else {}


def _log_ignored(keys: _Keys, ignored: list[str]) -> None:
    if ignored:
        names = ", ".join(brief(keys.prefix + key) for key in ignored)
        log.warning("The GGUF file's %s is ignored", names)


def _decoder(architecture: str, keys: _Keys, tensors: Mapping[str, GgufTensor]) -> Fields:
    heads, width = keys["attention.head_count"], keys["embedding_length"]
    if not (isinstance(heads, int) and isinstance(width, int) and heads > 0):
        raise JaxllmError(f"it has {brief(heads)} attention heads for a width of {brief(width)}")
    head_size = keys.get("attention.key_length", width // heads)
    keys.allow("attention.value_length", head_size)
    keys.allow("rope.dimension_count", head_size)
    fields = {
        "model_type": architecture,
        "hidden_size": width,
        "intermediate_size": keys["feed_forward_length"],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_theta": keys.get("rope.freq_base", 10_000.0),
        "rope_scaling": _rope_scaling(keys, tensors.get(ROPE_FACTORS)),
    }
    window = keys.get("attention.sliding_window") or None
    if architecture == "olmo2" and window:
        raise JaxllmError("it is OLMo 3 (olmo2 with a sliding window), which is not supported")
    if architecture not in ("llama", "mistral"):
        return fields
    # llama.cpp calls Mistral and Mixtral llama.
    if count := keys.get("expert_count"):
        experts = {"num_local_experts": count, "num_experts_per_tok": keys["expert_used_count"]}
        return fields | experts | {"model_type": "mixtral", "sliding_window": window}
    if window or architecture == "mistral":
        return fields | {"model_type": "mistral", "sliding_window": window}
    return fields


def _rope_scaling(keys: _Keys, factors: GgufTensor | None) -> Fields | None:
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


def _t5(keys: _Keys, tensors: Mapping[str, GgufTensor]) -> Fields:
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
