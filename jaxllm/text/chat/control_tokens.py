"""Control tokens give a prompt its structure, so only the template may write them.

To tell a template's tokens from the same characters in a client's text, a chat is rendered a second
time, with stand-ins for the characters that open and close such tokens. Every control token left
in that rendering is the template's own, however the client's texts were cut, joined or trimmed.
"""

import itertools
import json
import re
import sys
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxllm.errors import RequestError

FIRST_STAND_IN = 0x3400  # rare ideographs, which have no case and which repr() leaves alone
TAG = re.compile(r"</?\w+>|\[/?[A-Z_]+\]")  # such as </think>, which a template may search for


class ControlTokens:
    def __init__(self, added_tokens: Mapping[str, bool], written: str) -> None:
        """`added_tokens` maps each to whether it is special. `written` is the template's text."""
        self.special = {text for text, special in added_tokens.items() if special and text.strip()}
        #: Tags that are tokens but not special ones, as <tool_call> is in many vocabularies. A
        #: model writes them in its own turns.
        self.tags = {text for text in added_tokens if _is_tag(text) and text in written}
        self.tags -= self.special
        self.all = frozenset(self.special | self.tags)
        self.brackets = {c for text in self.all for c in (text[0], text[-1]) if _is_bracket(c)}
        words = {t for t in self.all if not self.brackets & {t[0], t[-1]}}
        #: The tokens that have no bracket to replace, and that the template does write.
        self.words = {word for word in words if word in written}
        self.pattern, self.word_pattern = any_of(self.all - words | self.words), any_of(self.words)
        # Tags that are only text stay as they are, so that the template treats them as it would.
        harmless = {tag for tag in TAG.findall(written) if not self.pattern.search(tag)}
        self.kept, self.kept_in_reply = any_of(harmless), any_of(harmless | self.tags)


class Escaper:
    """Puts stand-ins into one chat's texts, and takes them out of its prompt."""

    def __init__(self, controls: ControlTokens, prompt: str) -> None:
        """Chooses stand-ins that do not occur in `prompt`, the chat's unescaped rendering."""
        self._controls = controls
        replaced = sorted(controls.brackets | {word[0] for word in controls.words})
        self._stand_ins = dict(zip(replaced, _unused_letters(prompt), strict=False))
        if len(self._stand_ins) < len(replaced):
            raise RequestError("the chat has too many different characters", "messages")

    def escape(self, value: Any, is_reply: bool = False) -> Any:
        """Returns a copy of a JSON value, with stand-ins in all its strings.

        In a model's own reply, the tags that are not special tokens are kept.
        """
        if isinstance(value, str):
            parts = (self._controls.kept_in_reply if is_reply else self._controls.kept).split(value)
            parts[::2] = map(self._escape_text, parts[::2])
            return "".join(parts)
        if isinstance(value, Mapping):
            return {self.escape(k, is_reply): self.escape(v, is_reply) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, is_reply) for item in value]
        return value

    def split(self, escaped_prompt: str) -> list[str]:
        """Splits a prompt at the template's control tokens, and restores the client's text.

        The result has texts at the even indices, and control tokens at the odd ones.
        """
        parts = self._controls.pattern.split(escaped_prompt)
        for original, stand_in in self._stand_ins.items():
            for old, new in ((stand_in, original), (_as_json(stand_in), _as_json(original))):
                parts[::2] = [text.replace(old, new) for text in parts[::2]]
        return parts

    def _escape_text(self, text: str) -> str:
        controls, stand_ins = self._controls, self._stand_ins
        count = len(controls.words)
        while count:  # this repeats only if matches overlap
            text, count = controls.word_pattern.subn(lambda m: stand_ins[m[0][0]] + m[0][1:], text)
        for bracket in controls.brackets:
            text = text.replace(bracket, stand_ins[bracket])
        return text


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of these texts.

    It is built as a trie, so a thousand texts cost no more to match than a few.
    """
    return re.compile(f"({_trie(texts)})" if texts else "((?!))")


def _trie(texts: Iterable[str]) -> str:
    branches = []
    for first, group in itertools.groupby(sorted(texts, reverse=True), lambda text: text[:1]):
        rests = [text[1:] for text in group]
        branches.append(re.escape(first) + (_trie(rests) if any(rests) else ""))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _is_bracket(character: str) -> bool:
    return not (character.isalnum() or character.isspace() or character == "_")


def _is_tag(token: str) -> bool:
    """Whether an added token looks like a tag, unlike added words and runs of spaces."""
    return len(token) > 2 and token[0] != token[-1] and all(map(_is_bracket, token[0] + token[-1]))


def _as_json(character: str) -> str:
    """The character as `tojson(ensure_ascii=True)` writes it."""
    return json.dumps(character)[1:-1]


def _unused_letters(text: str) -> Iterator[str]:
    used, spelt = set(text), set(re.findall(r"\\u[0-9a-f]{4}", text))
    for letter in map(chr, range(FIRST_STAND_IN, sys.maxunicode)):
        is_unused = letter not in used and _as_json(letter)[-6:] not in spelt
        if is_unused and unicodedata.category(letter) == "Lo":
            yield letter
