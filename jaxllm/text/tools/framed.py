"""Formats that are described as data: the text around a call's name and around its arguments."""

import re
from collections.abc import Mapping, Sequence

from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar.rules import TAG, Rules
from jaxllm.text.parts import Call
from jaxllm.text.tools.arguments.syntax import Syntax, words
from jaxllm.text.tools.format import PastCall, ToolFormat
from jaxllm.text.tools.tool import NAME, Tool

NUMBER = re.compile(r":\d+$")


class Framed(ToolFormat):
    def __init__(
        self,
        call: str,
        arguments: Syntax,
        *,
        separator: str = "",
        section: tuple[str, str] = ("", ""),
        sign: str | None = None,
        numbered: bool = False,
    ) -> None:
        """`call` has {name} and {arguments} in it. The tags of a `section` enclose all the calls.

        A `numbered` name is followed by a colon and the call's number in the chat.
        """
        self._before, self._between, self._after = re.split("{name}|{arguments}", call)
        self._arguments, self._separator, self._section = arguments, separator, section
        self._numbered, self.sign = numbered, sign
        first, *others = TAG.findall(section[0] + call + section[1])
        self.marker, self.tags = first, (*others, *arguments.tags)
        self._opening = self._before.removeprefix(first)  # what is left of it after the marker

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        called = yield from self._read_call(cursor, tools)
        if called and self._section[1]:
            while (yield from cursor.attempt(self._read_call(cursor, tools))):
                pass
            yield from cursor.accept(self._section[1])
        return called

    def _read_call(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[bool]:
        if not (yield from _expect(cursor, self._opening)):
            return False
        yield from cursor.run(SPACE)
        name = yield from cursor.run(NAME)
        name = NUMBER.sub("", name) if self._numbered else name
        if not name or not (yield from _expect(cursor, self._between)):
            return False
        yield from cursor.run(SPACE)
        for start in ("{", *self._arguments.starts, *words(self._after)[:1]):
            if (yield from cursor.sees(start)):
                break
        else:  # the marker was only spoken of
            return False
        cursor.emit(Call(name))
        yield from self._arguments.read(cursor, tools[name].parameters if name in tools else {})
        for word in words(self._after):
            yield from cursor.accept(word)
        return True

    def write(self, calls: Sequence[PastCall]) -> str:
        each = (
            f"{self._before}{self._numbered_name(name, index)}{self._between}"
            f"{self._arguments.write(arguments)}{self._after}"
            for index, (name, arguments) in enumerate(calls)
        )
        return self._separator.join(each).join(self._section)

    def rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        def named(tool: Tool) -> str:
            head = self._opening + tool.name
            if self._numbered:
                head = f"{rules.literal(f'{head}:')} /[0-9]{{1,6}}/ {rules.literal(self._between)}"
            else:
                head = rules.literal(head + self._between)
            return f"{head} {self._arguments.rule(rules, tool)}"

        call = rules.define(f"{rules.either(*map(named, tools))} {rules.literal(self._after)}")
        gap = f"{rules.literal(self._separator)}?" if self._separator else ""
        if self._section[1]:
            more = f"({gap} {call})*" if parallel else ""
            return f"{call} {more} {rules.tag(self._section[1])}"
        # Some templates write the separator after the last call too.
        return f"{call} {gap} ({rules.tag(str(self.marker))} {call} {gap})*" if parallel else call

    def call_id(self, given: str, name: str, index: int) -> str:
        """The templates of a numbered format write a call's id in place of its name."""
        if not self._numbered:
            return given
        return TAG.sub("", self._before) + self._numbered_name(name, index)

    def _numbered_name(self, name: str, index: int) -> str:
        return f"{name}:{index}" if self._numbered else name


def _expect(cursor: Cursor, text: str) -> Reading[bool]:
    """Reads the text with any white space. Only its words with angle brackets must be there."""
    for word in words(text):
        if not (yield from cursor.accept(word)) and ("<" in word or ">" in word):
            return False
    return True
