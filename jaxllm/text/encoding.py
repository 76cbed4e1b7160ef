"""Turns text into token ids in bounded memory, with old and new versions of `tokenizers`."""

import secrets
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
import tokenizers

from jaxllm.errors import RequestError

# The library takes up to 400 bytes for each character, so a long text is read in windows.
WINDOW, LARGEST_WINDOW = 1 << 16, 1 << 20
OVERLAP = 1 << 10
SHIFTS = 256  # more than any token's length, so that one start falls between two tokens


class TooManyTokensError(Exception):
    """A text is too long. The argument is how many tokens were counted before giving up."""


class Encoder:
    def __init__(self, description: bytes) -> None:
        """Takes tokenizer.json's bytes. Any truncation or padding that was saved in it is off."""
        core: Any = tokenizers.Tokenizer.from_str(description.decode())
        if hasattr(core, "compile"):  # tokenizers 1.0 and later
            core.truncation = core.padding = None
            core = core.compile()
        else:
            core.no_truncation()
            core.no_padding()
        self.core = core

    def encode(self, text: str, most: float) -> list[int]:
        """Adds no special token. May raise TooManyTokensError for over `most` tokens."""
        if len(text) <= WINDOW:
            return self.encode_at_once(text)
        tokens: list[int] = []
        shared: dict[int, int] = {}  # one object for each id, or each token would take 32 bytes
        for part in self._parts(text):
            if len(tokens) > most:
                raise TooManyTokensError(len(tokens))
            tokens += map(shared.setdefault, part, part)
        return tokens

    def encode_start(self, text: str, count: int) -> list[int]:
        """At least the first `count` tokens, or all that there are. Far later ones are not read."""
        tokens: list[int] = []
        for part in self._parts(text):
            if len(tokens := tokens + part) >= count:
                break
        return tokens

    def encode_at_once(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike encode, encode_batch lets other threads run in every version of the library.
        return list(self.core.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def _parts(self, text: str) -> Iterator[list[int]]:
        """Encodes overlapping windows, and moves to the next at a point where their ids agree."""
        start, end, skipped = 0, WINDOW, 0
        tokens = self.encode_at_once(text[:end])
        while end < len(text):
            if found := self._overlap(text, end, tokens[skipped:]):
                next_start, overlap, middle = found
                following = self.encode_at_once(text[next_start : end + WINDOW])
                if following[: middle + 1] == overlap[: middle + 1]:
                    yield tokens[skipped : middle - len(overlap)]
                    start, end, skipped, tokens = next_start, end + WINDOW, middle, following
                    continue
            if (end := 2 * end - start) - start > LARGEST_WINDOW:
                message = f"the text has one word of over {LARGEST_WINDOW // 2:,} characters"
                raise RequestError(message, "prompt")
            tokens = self.encode_at_once(text[start:end])
        yield tokens[skipped:]

    def _overlap(self, text: str, end: int, tokens: list[int]) -> tuple[int, list[int], int] | None:
        """Finds a start, shortly before `end`, from which encoding gives the last of `tokens`.

        Returns that start, the tokens from it, and the index from which they agree. Not every start
        works, since digits are often grouped from the beginning of their run.
        """
        for start in range(end - OVERLAP, end - OVERLAP - SHIFTS, -1):
            overlap = self.encode_at_once(text[start:end])
            middle = len(overlap) // 2
            if middle and tokens[middle - len(overlap) :] == overlap[middle:]:
                return start, overlap, middle
        return None


class SealedEncoder:
    """An encoder in which no text can become a control token, since each has a secret name."""

    def __init__(self, description: bytes, controls: Collection[str]) -> None:
        secret = secrets.token_hex(16)
        names = self._names = {text: f"<{secret}{index}>" for index, text in enumerate(controls)}
        fields = msgspec.json.decode(description)
        for token in fields["added_tokens"]:
            if token["content"] in names:
                token |= {"content": names[token["content"]], "normalized": False}
                token["single_word"] = False
        # The model's own vocabulary may have them too, and its merges may lead to them.
        model = fields["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(text, text): i for text, i in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
            model["merges"] = [[a, b] for a, b in pairs if names.keys().isdisjoint((a, b, a + b))]
        self._encoder = Encoder(msgspec.json.encode(fields | {"post_processor": None}))

    def encode(self, parts: list[str], most: float) -> list[int]:
        """`parts` has texts at the even indices, and control tokens at the odd ones."""
        named = [self._names[part] if index % 2 else part for index, part in enumerate(parts)]
        return self._encoder.encode("".join(named), most)
