"""A checkpoint's tokenizer and chat template, over either generation of the tokenizers library."""

import functools
import json
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import tokenizers

from jaxllm.errors import JaxllmError, RequestError, first_line
from jaxllm.files import read_json
from jaxllm.text.chat_template import TEMPLATE_FILES, ChatTemplate
from jaxllm.text.tokenizer_file import read_description

#: Every file that a Tokenizer may read. Only the first is required.
FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *TEMPLATE_FILES)

# Byte-level vocabularies write printable bytes as themselves, and number the others from 256.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        self._core = _load_core(folder / "tokenizer.json")
        config = read_json(folder / "tokenizer_config.json", optional=True)
        specials = _special_tokens(read_json(folder / "special_tokens_map.json", optional=True))
        specials |= _special_tokens(config)
        self.eos_id: int | None = self._core.token_to_id(specials.get("eos_token", ""))
        #: bos_token, eos_token and the like.
        self.special_tokens = specials
        self.chat_template = ChatTemplate.find(
            folder, config, specials, lambda t: self._core.token_to_id(t) is not None, chat_template
        )
        #: No token stands for more characters than this.
        self.longest_token: int = max(map(len, self._core.get_vocab()))
        self._anchor = self.encode("a", add_special_tokens=False)
        self._pieces = [_Memo(functools.partial(self._find_bytes, skip)) for skip in (False, True)]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text has a lone surrogate at character {error.start}"
            ) from None
        # Unlike encode, encode_batch lets other threads run in every version of the library.
        return list(self._core.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def pieces(self, skip_special_tokens: bool = True) -> Mapping[int, bytes]:
        """What each token adds to the middle of a text. An unknown id adds nothing."""
        return self._pieces[bool(skip_special_tokens)]

    def pieces_with(self, tags: Iterable[str], skip_special_tokens: bool) -> Mapping[int, bytes]:
        """Like `pieces`, but those of the tags that are special tokens are never skipped."""
        pieces = self.pieces(skip_special_tokens)
        shown = {token: tag.encode() for tag in tags if (token := self.special_id(tag)) is not None}
        return ChainMap(shown, cast(dict[int, bytes], pieces)) if shown else pieces

    def special_id(self, text: str) -> int | None:
        token: int | None = self._core.token_to_id(text)
        return None if token is None or self.pieces()[token] else token

    def decode_all(self, tokens: list[int]) -> str:
        """A whole text, with its special tokens."""
        return str(self._core.decode(tokens, skip_special_tokens=False))

    def entry(self, token: int) -> str:
        """A token as the vocabulary lists it."""
        return str(self._core.id_to_token(token))

    def spell(self, token: int) -> str:
        """A token on its own. Part of a character is written as OpenAI does, so none look alike."""
        piece = self.pieces(skip_special_tokens=False)[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _find_bytes(self, skip_special: bool, token: int) -> bytes:
        piece = self._core.id_to_token(token)
        if piece is None:
            return b""
        # Decoders drop the space that starts a text, so the token is decoded after another.
        before = self._core.decode(self._anchor)
        text: str = self._core.decode([*self._anchor, token], skip_special_tokens=skip_special)
        text = text.removeprefix(before)
        if "\ufffd" in text:  # part of a character, which only the piece's spelling reveals
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(char in _BYTE_OF for char in piece):
                return bytes(_BYTE_OF[char] for char in piece)
        return text.encode()


class _Memo(dict[int, bytes]):
    def __init__(self, find: Callable[[int], bytes]) -> None:
        self._find = find

    def __missing__(self, token: int) -> bytes:
        return self.setdefault(token, self._find(token))


def _load_core(path: Path) -> Any:
    """The library's tokenizer, without any truncation or padding that was saved with it."""
    text = json.dumps(read_description(path.parent), ensure_ascii=False)
    try:
        core: Any = tokenizers.Tokenizer.from_str(text)
        if hasattr(core, "compile"):  # tokenizers 1.0 and later
            core.truncation = core.padding = None
            return core.compile()
    except Exception as error:
        raise JaxllmError(f"cannot read {path}: {first_line(error)}") from None
    core.no_truncation()
    core.no_padding()
    return core


def _special_tokens(fields: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like, each saved as a string, an object or null."""
    named = {name: value for name, value in fields.items() if name.endswith("_token")}
    texts = {name: v.get("content") if isinstance(v, dict) else v for name, v in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
