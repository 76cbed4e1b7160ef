"""Fields that a route does not have, but that other servers or our other routes would act on.

Ignoring one would give a wrong answer that looks right. So each is read as one of the route's own
fields, or refused by name, unless its value changes nothing.
"""

from collections.abc import Collection, Mapping
from typing import Any

from jaxllm.api.jobs.job import Json
from jaxllm.errors import RequestError

#: Other names for our settings, each with the fields where a route may keep that setting. A dot
#: leads into an object.
ALIASES: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("n_predict", "max_new_tokens", "max_completion_tokens", "max_output_tokens"),
        ("max_tokens",),
    ),
    "min_new_tokens": ("min_tokens",),
    "repeat_penalty": ("repetition_penalty",),
    "random_seed": ("seed",),
    **dict.fromkeys(("stop_sequences", "stop_strings"), ("stop",)),
    **dict.fromkeys(("n_cmpl", "num_return_sequences"), ("n",)),
    **dict.fromkeys(("reasoning_budget", "thinking_budget_tokens"), ("thinking_token_budget",)),
    **dict.fromkeys(("enable_thinking", "think"), ("chat_template_kwargs.enable_thinking",)),
    "reasoning_effort": ("reasoning.effort", "output_config.effort"),
    "documents": ("chat_template_kwargs.documents",),
    **dict.fromkeys(("guided_json", "json_schema"), ("structured_outputs.json",)),
    **dict.fromkeys(("guided_regex", "regex"), ("structured_outputs.regex",)),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf"), ("structured_outputs.grammar",)),
    "guided_choice": ("structured_outputs.choice",),
    "guided_whitespace_pattern": ("structured_outputs.whitespace_pattern",),
}

#: Fields that are refused, each with the similar fields that the error may suggest.
RELATIVES: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("response_format", "text", "output_config", "output_format", "format", "structural_tag"),
        ("response_format", "text.format", "output_config.format"),
    ),
    **dict.fromkeys(
        ("thinking", "reasoning"), ("reasoning_effort", "reasoning.effort", "thinking")
    ),
    **dict.fromkeys(
        ("system", "instructions", "system_prompt"), ("system", "instructions", "messages")
    ),
    **dict.fromkeys(("messages", "input", "prompt"), ("messages", "input", "prompt")),
    **dict.fromkeys(
        ("logprobs", "n_probs", "top_n_tokens", "logprob_token_ids", "post_sampling_probs"),
        ("top_logprobs",),
    ),
    **dict.fromkeys(("bad_words", "sequence_bias"), ("bad_words_ids",)),
    **dict.fromkeys(("allowed_token_ids", "logits_processors"), ("logit_bias",)),
    **dict.fromkeys(("lora", "lora_path", "adapter_id"), ("model",)),
    **dict.fromkeys(("return_tokens", "return_tokens_as_token_ids"), ("return_token_ids",)),
    "functions": ("tools",),
    "function_call": ("tool_choice",),
    "parallel_tool_calls": ("tool_choice",),
    "num_beams": ("use_beam_search",),
    "decoder_input_details": ("prompt_logprobs",),
    "return_full_text": ("echo",),
}

#: Fields that are refused, and that no route has a counterpart for.
UNSUPPORTED = (
    # OpenAI's and Anthropic's
    *("audio", "background", "container", "conversation", "mcp_servers", "modalities"),
    *("moderation", "previous_response_id", "suffix", "web_search_options"),
    # vLLM's and SGLang's
    *("chat_template", "custom_logit_processor", "prompt_embeds", "repetition_detection"),
    *("sampling_params", "truncate_prompt_tokens", "vllm_xargs"),
    # llama.cpp's
    *("adaptive_target", "dry_multiplier", "dynatemp_range", "grammar_lazy", "grammar_triggers"),
    *("min_keep", "mirostat", "mirostat_mode", "n_indent", "reasoning_format", "response_fields"),
    *("samplers", "t_max_predict_ms", "tfs_z", "top_n_sigma", "typ_p", "xtc_probability"),
    # TGI's, transformers' and Ollama's
    *("details", "epsilon_cutoff", "eta_cutoff", "guidance_scale", "options", "parameters"),
    *("penalty_alpha", "tool_prompt", "top_a", "truncate", "typical_p", "watermark"),
)

#: The fields above that would change a chat's prompt, which /tokenize therefore cannot ignore.
SHAPE_THE_PROMPT = frozenset(["chat_template", "enable_thinking", "think", "functions", "system"])

#: The values that change nothing. For any other field they are false, 0 and whatever is empty.
NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "n_cmpl", "num_return_sequences", "best_of", "num_beams"), (1,)),
    **dict.fromkeys(("length_penalty", "typical_p", "typ_p", "tfs_z", "guidance_scale"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("parallel_tool_calls", "include_reasoning", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("enable_thinking", "think"), (False,)),
    "min_keep": (0, 1),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "reasoning_format": ("auto", "deepseek"),
    "response_format": ({"type": "text"},),
    "web_search_options": (),
}
EMPTY: tuple[Any, ...] = (False, "", [], {})
KNOWN = frozenset([*ALIASES, *RELATIVES, *UNSUPPORTED])


def translate(given: Json, own: Collection[str], elsewhere: Collection[str]) -> None:
    """Moves each alias in a body to its place among the route's `own` fields, and refuses the rest.

    `elsewhere` has the fields that only our other routes act on.
    """
    for name in [name for name, value in given.items() if name not in own and value is not None]:
        value, place = given[name], _first_owned(ALIASES.get(name, ()), own)
        if place:
            _put(given, place, name, value)
        elif (name in KNOWN or name in elsewhere) and value not in NEUTRAL.get(name, EMPTY):
            place = _first_owned(RELATIVES.get(name, ()), own)
            way_out = f"use {place}" if place else "leave it out"
            raise RequestError(f"{name} is not supported on this route; {way_out}", name)


def _first_owned(places: tuple[str, ...], own: Collection[str]) -> str | None:
    return next((place for place in places if place.partition(".")[0] in own), None)


def _put(body: Json, place: str, alias: str, value: Any) -> None:
    # llama.cpp's clients send -1 for a setting that they leave alone.
    if value in ("", []) or (value == -1 and body.get(place) is not None):
        return
    holder, (outer, _, key) = body, place.rpartition(".")
    if outer:
        holder = body[outer] = {} if body.get(outer) is None else body[outer]
    if not isinstance(holder, dict):  # the body's own check will say so
        return
    if holder.get(key) not in (None, value):
        raise RequestError(f"{alias} and {place} differ; give only {place}", alias)
    holder[key] = value
