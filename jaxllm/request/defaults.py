"""The sampling defaults that a checkpoint's generation_config.json gives."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxllm.errors import JaxllmError, RequestError, brief
from jaxllm.request.params import SamplingParams

log = logging.getLogger(__name__)

#: By their names in transformers, with ours.
APPLIED = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
    **{name: name for name in ("length_penalty", "early_stopping", "no_repeat_ngram_size")},
    **{name: name for name in ("bad_words_ids", "suppress_tokens")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
#: Settings that change what transformers generates, each with its value that changes nothing.
NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_repetition_penalty",), 1),
    **dict.fromkeys(("min_length", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "token_healing"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers")),
}


def sampling_defaults(
    generation: Mapping[str, Any], vocab_size: int, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """By their names in SamplingParams. The log lists them, and those that are not applied."""
    defaults: dict[str, Any] = {ours: generation.get(name) for name, ours in APPLIED.items()}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0
    for name, value in (overrides or {}).items():
        if name not in (*APPLIED, "max_tokens"):
            raise JaxllmError(
                f"--override-generation-config has {brief(name)}; it may have {', '.join(APPLIED)}"
            )
        defaults[APPLIED.get(name, name)] = value
    defaults = {name: value for name, value in defaults.items() if value not in (None, [])}
    try:
        replace(SamplingParams(max_tokens=None), **defaults).check_ids(vocab_size)
    except RequestError as error:
        files = "generation_config.json" + " or --override-generation-config" * bool(overrides)
        raise JaxllmError(
            f"{files}: {error} (--generation-config vllm ignores that file)"
        ) from None
    if defaults:
        listed = ", ".join(f"{name}={value!r:.60}" for name, value in defaults.items())
        log.info("Sampling defaults: %s (--generation-config vllm turns them off)", listed)
    if others := [n for n, v in NOT_APPLIED.items() if generation.get(n) not in (None, [], v)]:
        log.warning("Not applied from generation_config.json: %s", ", ".join(others))
    return defaults
