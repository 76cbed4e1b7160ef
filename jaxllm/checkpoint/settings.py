"""What a checkpoint says about how to run it: its type, its end tokens, its sampling defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from jaxllm.checkpoint.quantized.scheme import Scheme, read_scheme
from jaxllm.checkpoint.source import Source
from jaxllm.errors import JaxllmError, brief
from jaxllm.files import read_json
from jaxllm.models.families import text_fields

DTYPES = ("bfloat16", "float16", "float32")
# The settings of transformers' `generate` that older checkpoints keep in config.json.
GENERATION_KEYS = frozenset(
    """
    bad_words_ids begin_suppress_tokens bos_token_id decoder_start_token_id diversity_penalty
    do_sample early_stopping encoder_no_repeat_ngram_size encoder_repetition_penalty eos_token_id
    epsilon_cutoff eta_cutoff exponential_decay_length_penalty forced_bos_token_id
    forced_eos_token_id guidance_scale length_penalty max_length max_new_tokens min_length
    min_new_tokens min_p no_repeat_ngram_size num_beam_groups num_beams num_return_sequences
    pad_token_id penalty_alpha repetition_penalty sequence_bias stop_strings suppress_tokens
    temperature top_h top_k top_p typical_p
    """.split()  # noqa: SIM905
)


def generation_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the generation settings that a config.json holds."""
    parts = text_fields(config), config
    return {
        k: v for part in parts for k, v in part.items() if k in GENERATION_KEYS and v is not None
    }


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies --hf-overrides. A tower's config is updated, and any other value is replaced."""
    if stored := overrides.keys() & {"quantization_config", "compression_config"}:
        raise JaxllmError(f"--hf-overrides cannot set {min(stored)}, which the weights must match")
    changed = config | dict(overrides)
    for name, own in overrides.items():
        if name.endswith("_config") and all(isinstance(x, dict) for x in (own, config.get(name))):
            changed[name] = overridden(config[name], own)
    if isinstance(text := changed.get("text_config"), dict):  # which is all that the model reads
        inner = overrides.keys() & {*text, "rope_scaling", "rope_parameters"}
        changed["text_config"] = text | {key: overrides[key] for key in inner - {"model_type"}}
    return changed


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any]  # config.json
    generation: dict[str, Any]  # generation_config.json, or else such settings of config.json
    scheme: Scheme | None  # if its weights are quantized

    @classmethod
    def read(cls, source: Source, overrides: Mapping[str, Any] | None = None) -> Self:
        config = overridden(read_json(source.folder / "config.json"), overrides or {})
        if source.fetch("generation_config.json"):
            generation = read_json(source.folder / "generation_config.json")
        else:
            generation = generation_fields(config)
        config = text_fields(config)
        if (start := generation.get("decoder_start_token_id")) is not None:
            config["decoder_start_token_id"] = start  # as in transformers' `generate`
        scheme = read_scheme(source, config)
        if scheme and scheme.has_cache_scales:
            config["has_cache_scales"] = True
        return cls(config, generation, scheme)

    @property
    def dtype(self) -> str | None:
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        return stated if stated in DTYPES else None

    @property
    def eos_ids(self) -> set[int]:
        """The end tokens of both files.

        Chat models often list their end-of-turn token in only one of them.
        """
        found = set()
        for fields in (self.config, self.generation):
            value = fields.get("eos_token_id")
            ids = [] if value is None else value if isinstance(value, list) else [value]
            try:
                found.update(msgspec.convert(ids, list[int], strict=False))  # 1.0 is an id too
            except msgspec.ValidationError:
                raise JaxllmError(
                    f"the checkpoint's eos_token_id is {brief(value)}, not token ids"
                ) from None
        return found
