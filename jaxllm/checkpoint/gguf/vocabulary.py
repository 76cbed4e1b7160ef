"""tokenizer.json and its settings, from a GGUF file's vocabulary.

A file keeps the tokens and only names the rules, so those here are the original tokenizers'.
"""

import base64
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from jaxllm.checkpoint.gguf.splitting import SPLITTINGS
from jaxllm.errors import JaxllmError, brief
from jaxllm.files import REPEAT
from jaxllm.layers.config import Fields

SPACE = "▁"
EMBEDDED = "tokenizer.huggingface.json"
# Chat models end a turn with these, and a file seldom lists more than one.
ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
)
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "t5": {"eos": 1, "unknown": 2}}
NUM_SENTINELS = 100  # T5's <extra_id_N>


def unsupported_reason(metadata: Mapping[str, Any]) -> str | None:
    """Returns the reason why the file's own tokenizer cannot be used, or None if it can."""
    kind, pre = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if EMBEDDED in metadata:
        return None
    if kind is None or "tokenizer.ggml.tokens" not in metadata:
        return "it has no tokenizer"
    if kind not in ("gpt2", "llama", "gemma4", "t5"):
        return f"its tokenizer {brief(kind)} is not supported (gpt2, llama, gemma4 and t5 are)"
    if kind == "gpt2" and pre is None:
        return "it does not name its pre-tokenizer (tokenizer.ggml.pre)"
    if kind == "gpt2" and pre not in SPLITTINGS:
        return f"its pre-tokenizer {brief(pre)} is not supported ({', '.join(SPLITTINGS)} are)"
    return None


def chat_templates(metadata: Mapping[str, Any]) -> list[Fields]:
    """Returns the file's chat templates, as tokenizer_config.json lists them."""
    names = {"default": "tokenizer.chat_template"}
    names |= {key.split(".")[2]: key for key in metadata if key.startswith(f"{names['default']}.")}
    return [{"name": n, "template": metadata[key]} for n, key in names.items() if metadata.get(key)]


class Vocabulary:
    """The tokens of a GGUF file and their rules. It is empty if the file has no tokenizer."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._embedded = metadata.get(EMBEDDED)
        self._keys = {key.removeprefix("tokenizer.ggml."): v for key, v in metadata.items()}
        self._kind = self._keys.get("model", "")
        tokens = list(self._keys.get("tokens", ()))
        self._size = len(tokens)
        # Converters name the embeddings' spare rows, which are no tokens.
        while tokens and re.fullmatch(r"\[PAD\d+\]", tokens[-1]):
            tokens.pop()
        self._tokens: list[str] = tokens
        self._types = self._each("token_type", TokenType.NORMAL)

    def special_tokens(self) -> dict[str, str]:
        ids = {name: self._id(role) for role, name in ROLES.items()}
        return {name: self._tokens[index] for name, index in ids.items() if index is not None}

    def special_ids(self) -> Fields:
        """Returns the special tokens' ids, as fields of config.json."""
        ends = [self._id(role) for role in ("eos", "eot", "eom")]
        usual = {index: token for index, token, _ in self._added() if token in ENDINGS}
        ends += usual
        if "<|call|>" in usual.values():  # in Harmony, <|end|> closes one message of a turn
            ends = [index for index in ends if index is None or usual.get(index) != "<|end|>"]
        eos = [index for index in dict.fromkeys(ends) if index is not None]
        ids = {"bos_token_id": self._id("bos"), "pad_token_id": self._id("padding")}
        return ids | {"eos_token_id": eos} if eos else {}

    def tokenizer_json(self) -> bytes:
        if self._embedded:
            return str(self._embedded).encode()
        if self._kind == "t5":
            parts = self._unigram()
        else:
            parts = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        entries = self._entries()
        added = [
            {"id": index, "content": entries[index], "special": special, **flags}
            for index, _, special in self._added()
        ]
        whole = {"version": "1.0", "added_tokens": added} | parts
        return json.dumps(whole, ensure_ascii=False, separators=(",", ":")).encode()

    def _byte_level(self) -> Fields:
        rules = SPLITTINGS[self._keys["pre"]]
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [split | {"pattern": {"Regex": pattern}} for pattern in rules.patterns]
        steps.append(level | {"use_regex": not rules.patterns})
        if rules.digits:
            steps.insert(0, {"type": "Digits", "individual_digits": True})
        return {
            "normalizer": {"type": "NFC"} if self._keys.get("normalizer.nfc", rules.nfc) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": self._frame(bos=rules.adds_bos),
            "decoder": level | {"use_regex": True},
            "model": self._bpe(self._merges()) | {"ignore_merges": rules.whole_words},
        }

    def _merges(self) -> list[Any]:
        if "merges" not in self._keys:
            raise JaxllmError("its metadata has no tokenizer.ggml.merges")
        return list(self._keys["merges"])

    def _sentencepiece(self) -> Fields:
        # Llama 2 starts a word after each special token too, and Mistral, since it has had a
        # token for [INST], only at the start. Few files say which.
        usual = "first" if "[INST]" in self._tokens else None
        scheme = self._keys.get("metaspace.prepend_scheme", usual)
        prefixed = self._keys.get("add_space_prefix", self._kind == "llama")
        if scheme := scheme if prefixed else "never":
            parts = {"pre_tokenizer": _metaspace(scheme, split=False)}
        else:
            steps = [{"type": "Prepend", "prepend": SPACE}, _replace("String", " ", SPACE)]
            parts = {"normalizer": {"type": "Sequence", "normalizers": steps}}
        decoders = [_replace("String", SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if prefixed:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = {"unk_token": self.special_tokens().get("unk_token"), "fuse_unk": True}
        unknown["byte_fallback"] = "<0x00>" in self._tokens
        merges = self._merges_by_score() if self._kind == "llama" else self._merges()
        return parts | {
            "post_processor": self._frame(bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": self._bpe(merges) | unknown,
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """Derives BPE merges from the scores.

        SentencePiece joins the two neighbours that make the token with the best score.
        """
        scores, kinds = self._each("scores", 0.0), enumerate(self._types)
        ids = {self._tokens[index]: index for index, kind in kinds if kind == TokenType.NORMAL}
        merges = []
        for token in sorted(ids, key=lambda token: -scores[ids[token]]):
            halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
            known = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
            merges += sorted(known, key=lambda pair: ids[pair[0]])
        return merges

    def _unigram(self) -> Fields:
        scores = self._each("scores", 0.0)
        if self._size - len(self._tokens) >= NUM_SENTINELS:  # llama.cpp takes them for padding
            self._tokens += [f"<extra_id_{n}>" for n in reversed(range(NUM_SENTINELS))]
            self._types += [TokenType.CONTROL] * NUM_SENTINELS
            scores += [0.0] * NUM_SENTINELS
        space = _metaspace("always" if self._keys.get("add_space_prefix", True) else "never", True)
        normalizers, steps = [], [space]
        if (table := self._keys.get("precompiled_charsmap")) is not None:
            encoded = base64.b64encode(table.tobytes()).decode()
            normalizers.append({"type": "Precompiled", "precompiled_charsmap": encoded})
        if self._keys.get("remove_extra_whitespaces"):
            steps.insert(0, {"type": "WhitespaceSplit"})
        model = {"type": "Unigram", "vocab": list(zip(self._entries(), scores, strict=True))}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps[1:] else space,
            "post_processor": self._frame(eos=True),
            "decoder": space,
            "model": model | {"unk_id": self._id("unknown")},
        }

    def _bpe(self, merges: list[Any]) -> Fields:
        ids = {token: index for index, token in enumerate(self._entries())}
        return {"type": "BPE", "vocab": ids, "merges": merges}

    def _entries(self) -> list[str]:
        """Returns the tokens, each with a unique spelling, as tokenizer.json needs.

        If several tokens are equal, text is encoded to the last, as in llama.cpp. The earlier ones
        get a marker appended.
        """
        entries: list[str] = []
        repeats: Counter[str] = Counter()
        for token in reversed(self._tokens):
            entries.append(token + REPEAT * repeats[token])
            repeats[token] += 1
        return entries[::-1]

    def _frame(self, bos: bool = False, eos: bool = False) -> Fields:
        """Returns the post-processor that adds BOS and EOS tokens around a text.

        The arguments are the defaults for a file that does not say.
        """
        around: dict[str, list[Fields]] = {"bos": [], "eos": []}
        named = {}
        for role, usual in ("bos", bos), ("eos", eos):
            if self._keys.get(f"add_{role}_token", usual) and (index := self._id(role)) is not None:
                token = self._tokens[index]
                around[role] = [{"SpecialToken": {"id": token, "type_id": 0}}]
                named[token] = {"id": token, "ids": [index], "tokens": [token]}
        first, second = (
            [*around["bos"], {"Sequence": {"id": text, "type_id": 0}}, *around["eos"]]
            for text in "AB"
        )
        forms = {"single": first, "pair": first + second}
        return {"type": "TemplateProcessing", "special_tokens": named} | forms

    def _added(self) -> list[tuple[int, str, bool]]:
        """Returns the tokens that are matched verbatim in a text, and whether each is special."""
        special = TokenType.CONTROL, TokenType.UNKNOWN
        found = (*special, TokenType.USER_DEFINED)
        kinds = enumerate(self._types)
        return [(i, self._tokens[i], kind in special) for i, kind in kinds if kind in found]

    def _id(self, role: str) -> int | None:
        index = self._keys.get(f"{role}_token_id", DEFAULT_IDS.get(self._kind, {}).get(role))
        return index if index in range(len(self._tokens)) else None

    def _each(self, key: str, default: Any) -> list[Any]:
        """Returns the metadata array `key`, which has a number for each token."""
        if key not in self._keys:
            return [default] * len(self._tokens)
        if len(self._keys[key]) < len(self._tokens):
            raise JaxllmError(f"tokenizer.ggml.{key} is shorter than the list of tokens")
        return list(self._keys[key][: len(self._tokens)].tolist())


def _metaspace(scheme: str, split: bool) -> Fields:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}


def _replace(kind: str, pattern: str, content: str) -> Fields:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}
