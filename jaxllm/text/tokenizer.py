"""A checkpoint's tokenizer and chat template."""

import bisect
import functools
import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import msgspec

from jaxllm.errors import JaxllmError, first_line
from jaxllm.text.chat.control_tokens import any_of
from jaxllm.text.chat.template import TEMPLATE_FILES, ChatTemplate
from jaxllm.text.encoding import Encoder, TooManyTokensError
from jaxllm.text.tokenizer_file import (
    DESCRIPTION_FILES,
    read_description,
    read_settings,
    repeated_ids,
)

#: Every file that a Tokenizer may read. Only the first is required.
FILES = (*DESCRIPTION_FILES, *TEMPLATE_FILES)

LONG_TEXT = 1 << 15  # tokens; decoding more in the library would hold up other threads

# Byte-level vocabularies write printable bytes as themselves, and number the others from 256.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        fields = read_description(folder)
        try:
            #: tokenizer.json's bytes, with what the files beside it add.
            self.description = msgspec.json.encode(fields)
            self._encoder = Encoder(self.description)
        except Exception as error:
            path = folder / "tokenizer.json"
            raise JaxllmError(f"cannot read {path}: {first_line(error)}") from None
        self._core = self._encoder.core
        self._repeats = repeated_ids(fields)
        #: The tokens that are found in a text before it is split, and whether each is special.
        self.added_tokens = {t["content"]: bool(t.get("special")) for t in fields["added_tokens"]}
        settings = read_settings(folder)
        #: bos_token, eos_token and the like.
        self.special_tokens = _special_tokens(settings)
        self.eos_id = self.token_id(self.special_tokens.get("eos_token", ""))
        self.chat_template = ChatTemplate.find(
            folder, settings, self.special_tokens, self._has_token, chat_template
        )
        vocabulary = self._core.get_vocab()
        #: How many tokens there are, the added ones included.
        self.size = len(vocabulary)
        #: No token stands for more characters than this.
        self.longest_token: int = max(map(len, vocabulary))
        self._anchor = self._encoder.encode_at_once("a")
        framed, size = self._encoder.encode_at_once("a", add_special_tokens=True), len(self._anchor)
        at = next(i for i in range(len(framed) + 1) if framed[i : i + size] == self._anchor)
        self._frame = framed[:at], framed[at + size :]
        self._pieces = [_Memo(functools.partial(self._find_bytes, skip)) for skip in (False, True)]

    def encode(
        self, text: str, *, add_special_tokens: bool = True, most: float = math.inf
    ) -> list[int]:
        """A text's ids. Raises TooManyTokensError early if it has far more than `most` tokens."""
        if (fewest := len(text) // self.longest_token) > most:
            raise TooManyTokensError(fewest)
        tokens = self._encoder.encode(well_formed(text), most)
        return self.with_special_tokens(tokens) if add_special_tokens else tokens

    def encode_start(self, text: str, count: int) -> list[int]:
        """At least a text's first `count` ids, or all that it has, with no special tokens."""
        return self._encoder.encode_start(well_formed(text), count)

    def with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Adds the tokens that the tokenizer puts around a whole text, such as its start token."""
        return [*self._frame[0], *tokens, *self._frame[1]]

    def has_special_tokens(self, tokens: list[int]) -> bool:
        """Whether these could have come from `with_special_tokens`."""
        before, after = self._frame
        return tokens[: len(before)] == before and tokens[len(tokens) - len(after) :] == after

    def join_pair(self, first: list[int], second: list[int]) -> tuple[list[int], int]:
        """Two texts' ids as a cross-encoder reads them, and how many have the token type 0."""
        before, between, after, boundary = self._pair_frame
        tokens = [*before, *first, *between, *second, *after]
        return tokens, len(tokens) if boundary is None else boundary + len(first)

    @functools.cached_property
    def _pair_frame(self) -> tuple[list[int], list[int], list[int], int | None]:
        """The ids around a pair's texts, and where type 1 starts if the first text is empty."""
        (pair,) = self._core.encode_batch([("a", "a")], add_special_tokens=True)
        ids, types, size = list(pair.ids), list(pair.type_ids), len(self._anchor)
        first, second = (i for i in range(len(ids)) if ids[i : i + size] == self._anchor)
        boundary = types.index(1) - size if 1 in types else None
        return ids[:first], ids[first + size : second], ids[second + size :], boundary

    def token_id(self, text: str) -> int | None:
        return cast(int | None, self._core.token_to_id(text))

    def _has_token(self, text: str) -> bool:
        return self.token_id(text) is not None

    def pieces(self, skip_special_tokens: bool = True) -> Mapping[int, bytes]:
        """The bytes that each token adds to the middle of a text. An unknown id adds nothing."""
        return self._pieces[bool(skip_special_tokens)]

    def pieces_with(self, tags: Iterable[str], skip_special_tokens: bool) -> Mapping[int, bytes]:
        """Like `pieces`, but a special token that is one of the `tags` is never skipped."""
        pieces = self.pieces(skip_special_tokens)
        shown = {token: tag.encode() for tag in tags if (token := self.special_id(tag)) is not None}
        return ChainMap(shown, cast(dict[int, bytes], pieces)) if shown else pieces

    def specials_in(self, stops: Iterable[str]) -> set[str]:
        """The special tokens that these stop strings have in them, or start to spell."""
        found = set()
        for stop in stops:
            found.update(self._special_pattern.findall(stop))
            at = bisect.bisect(self._specials, stop)
            while (
                len(stop) > 1 and at < len(self._specials) and self._specials[at].startswith(stop)
            ):
                found.add(self._specials[at])
                at += 1
        return found

    @functools.cached_property
    def _specials(self) -> list[str]:
        return sorted(text for text, is_special in self.added_tokens.items() if is_special)

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return any_of(self._specials)

    def special_id(self, text: str) -> int | None:
        token = self.token_id(text)
        return None if token is None or self.pieces()[token] else token

    def decode_all(self, tokens: list[int]) -> str:
        """Decodes a whole text, including its special tokens."""
        if len(tokens) <= LONG_TEXT:
            tokens = [self._repeats.get(token, token) for token in tokens]
            return str(self._core.decode(tokens, skip_special_tokens=False))
        pieces = self.pieces(skip_special_tokens=False)
        data = bytearray()
        for token in tokens:
            data += pieces[token]
        text = data.decode(errors="replace")
        return text if self.decode_all(tokens[:1]).startswith(" ") else text.removeprefix(" ")

    def entry(self, token: int) -> str:
        """A token as the vocabulary lists it."""
        return str(self._core.id_to_token(token))

    def spell(self, token: int) -> str:
        """A token's own text. Part of a character is written as bytes, as OpenAI's API does."""
        piece = self.pieces(skip_special_tokens=False)[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _find_bytes(self, skip_special: bool, token: int) -> bytes:
        token = self._repeats.get(token, token)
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


def well_formed(text: str) -> str:
    """Replaces each lone surrogate, as in a text that was cut inside an emoji, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _special_tokens(fields: Mapping[str, Any]) -> dict[str, str]:
    """The texts of bos_token, eos_token and the like, which are saved as strings or objects."""
    named = {name: value for name, value in fields.items() if name.endswith("_token")}
    texts = {name: v.get("content") if isinstance(v, dict) else v for name, v in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
