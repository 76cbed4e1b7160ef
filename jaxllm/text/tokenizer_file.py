"""Reads tokenizer.json, and amends it from the files beside it as transformers does."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxllm.errors import JaxllmError
from jaxllm.files import REPEAT, read_json
from jaxllm.text import wordpiece
from jaxllm.text.wordpiece import WORDPIECES

Fields = dict[str, Any]

#: Every file that `read_description` may read. Only the first is required.
DESCRIPTION_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)
# For these families transformers ignores `tokenizer_class`, and takes tokenizer.json's rules.
_CLASS_IGNORED = ("ministral", "mistral", "mixtral", "olmo2", "phi3")
_USUAL_CLASS = {
    **dict.fromkeys(("gpt2", "gptj", "opt"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("bert", "distilbert"), "BertTokenizer"),
    "t5": "T5Tokenizer",
}
_BERT = ("BertTokenizer", "DistilBertTokenizer")
_SPACE = "▁"


def read_description(folder: Path) -> Fields:
    """The content of tokenizer.json, with the tokens and rules that its settings files add.

    `add_bos_token` and `add_eos_token` change nothing: tokenizer.json's post-processor decides.
    """
    path, settings = folder / "tokenizer.json", read_settings(folder)
    config = read_json(folder / "config.json", optional=True)
    if path.exists():
        description = read_json(path)
    elif _class_name(settings, config) in _BERT and (folder / WORDPIECES).exists():
        description = wordpiece.describe(folder / WORDPIECES, settings)
    else:
        raise JaxllmError(
            f"{folder} has no tokenizer.json; transformers' "
            "AutoTokenizer.from_pretrained(...).save_pretrained(...) writes one"
        )
    model = description.get("model")
    if not isinstance(model, dict) or not isinstance(model.get("vocab"), dict | list):
        raise JaxllmError(f"cannot read {path}: it has no model with a vocabulary")
    try:
        _add_tokens(description, settings, folder)
        _apply_class(description, settings, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise JaxllmError(
            f"cannot read the tokenizer in {folder}: an added token or a rule in tokenizer.json, "
            f"tokenizer_config.json or added_tokens.json is malformed ({error!r:.100})"
        ) from None
    if read_json(folder / "sentence_bert_config.json", optional=True).get("do_lower_case"):
        steps = [{"type": "Lowercase"}, *filter(None, [description.get("normalizer")])]
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return description


def read_settings(folder: Path) -> Fields:
    """Reads tokenizer_config.json. In the older layout, special_tokens_map.json overrides it."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    named = read_json(folder / "special_tokens_map.json", optional=True)
    return named | settings if "added_tokens_decoder" in settings else settings | named


def repeated_ids(description: Fields) -> dict[int, int]:
    """For each token that is marked with REPEAT, the id of the token that it decodes like."""
    ids = _ids(description["model"]["vocab"])
    marked = {text: text.rstrip(REPEAT) for text in ids if text.endswith(REPEAT)}
    return {ids[text]: ids[plain] for text, plain in marked.items() if plain in ids}


def _ids(vocab: dict[str, int] | list[Any]) -> dict[str, int]:
    """Each token's id. A Unigram vocabulary is a list of pairs of a token and its score."""
    return vocab if isinstance(vocab, dict) else {pair[0]: i for i, pair in enumerate(vocab)}


def _add_tokens(description: Fields, settings: Fields, folder: Path) -> None:
    """Adds the tokens that only the settings list. A new one takes the next free id."""
    added = {token["content"]: token for token in description.get("added_tokens") or ()}
    named = [_token(token, special=True) for token in _named_tokens(settings)]
    extra = [_token(token, special=True) for token in _extra_tokens(settings)]
    if "added_tokens_decoder" in settings:
        by_id = sorted(settings["added_tokens_decoder"].items(), key=lambda pair: int(pair[0]))
        listed = [_token(token, special=token.get("special", False)) for _, token in by_id]
    else:
        ids = read_json(folder / "added_tokens.json", optional=True)
        special = {token["content"] for token in named + extra}
        texts = sorted(ids.keys() - added.keys(), key=ids.__getitem__)
        listed = [_token(text, special=text in special) for text in texts]

    vocab = description["model"]["vocab"]
    next_id = max([len(vocab), *(token["id"] + 1 for token in added.values())])
    vocab = _ids(vocab)
    has_role = {token["content"] for token in named}
    known = added.keys() | {token["content"] for token in listed}
    for token in listed + [token for token in named + extra if token["content"] not in known]:
        text = token["content"]
        if not text or token.items() <= added.get(text, {}).items():
            continue
        index = added[text]["id"] if text in added else vocab.get(text, next_id)
        next_id = max(next_id, index + 1)
        added[text] = token | {"id": index, "special": token["special"] or text in has_role}
    description["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def _named_tokens(settings: Fields) -> Iterator[str | Fields]:
    """The special tokens that have a role, such as bos_token and eos_token."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        named |= settings["extra_special_tokens"]
    # New tokens are numbered in this order.
    usual = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    for name in dict.fromkeys([*usual, *named]):
        if isinstance(named.get(name), str | dict):
            yield named[name]


def _extra_tokens(settings: Fields) -> list[str | Fields]:
    """The special tokens that have no role."""
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return tokens if isinstance(tokens, list) else []


def _token(saved: str | Fields, *, special: bool) -> Fields:
    """An entry of `added_tokens`, without its id."""
    given = {"content": saved} if isinstance(saved, str) else saved
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    flags = {name: given.get(name, default) for name, default in usual.items()}
    return {"content": given["content"], **flags, "special": special}


def _class_name(settings: Fields, config: Fields) -> str:
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return str(name or _USUAL_CLASS.get(str(config.get("model_type")))).removesuffix("Fast")


def _apply_class(description: Fields, settings: Fields, config: Fields) -> None:
    """Sets the rules for spaces that transformers' tokenizer classes take from the settings."""
    if config.get("model_type") in _CLASS_IGNORED:
        return
    name, steps = _class_name(settings, config), _steps(description.get("pre_tokenizer"))
    byte_level = [step for step in steps if step["type"] == "ByteLevel"]
    if name in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        for step in byte_level:
            step["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    elif name == "LlamaTokenizer" and not byte_level and config.get("model_type") != "qwen2":
        description |= _llama_rules(settings)
    elif name == "T5Tokenizer" and [step["type"] for step in steps] == ["Metaspace"]:
        steps.insert(0, {"type": "WhitespaceSplit"})  # so that a trailing space is no token
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def _llama_rules(settings: Fields) -> Fields:
    """Llama's rules: a space goes before the text, and with `legacy` after special tokens too."""
    decoders: list[Fields] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    scheme = "never"
    if settings.get("add_prefix_space") is not False:
        scheme = "always" if settings.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return {
        "normalizer": None,
        "pre_tokenizer": spaces,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _steps(pre_tokenizer: Mapping[str, Any] | None) -> list[Any]:
    if pre_tokenizer is None:
        return []
    if pre_tokenizer["type"] != "Sequence":
        return [pre_tokenizer]
    return [step for part in pre_tokenizer["pretokenizers"] for step in _steps(part)]
