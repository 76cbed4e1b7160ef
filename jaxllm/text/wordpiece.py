"""Describes the tokenizer of a BERT checkpoint that has only vocab.txt, as tokenizer.json would."""

from pathlib import Path
from typing import Any

from jaxllm.errors import JaxllmError
from jaxllm.files import read_text

WORDPIECES = "vocab.txt"
SPECIALS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}


def describe(file: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` are those of tokenizer_config.json."""
    vocab = {piece: i for i, piece in enumerate(read_text(file).removesuffix("\n").split("\n"))}
    if missing := [token for token in SPECIALS.values() if token not in vocab]:
        raise JaxllmError(f"{file} lacks {missing[0]}, and there is no tokenizer.json beside it")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[token], "content": token, "special": True, **flags}
            for token in SPECIALS.values()
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", vocab["[SEP]"]],
            "cls": ["[CLS]", vocab["[CLS]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }
