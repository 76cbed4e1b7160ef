"""The form of a chat's reply: reasoning, then text or tool calls.

One ReplyForm gives both the reply's parser and its grammar, so the two always agree.
"""

from dataclasses import dataclass, field
from functools import partial

from jaxllm.errors import RequestError
from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar.rules import ANYTHING, Rules
from jaxllm.text.parts import Call, Part, Text, Thought
from jaxllm.text.reasoning import THINK_TAGS, ReasoningFormat, Thinking
from jaxllm.text.tools.format import ToolFormat
from jaxllm.text.tools.tool import ToolUse


@dataclass(frozen=True)
class ReplyForm:
    thinking: Thinking = "never"
    tools: ToolUse = field(default_factory=ToolUse)
    calls: ToolFormat | None = None  # the format of tool calls, if there are tools
    prefill: str = ""  # the start of the answer, if the prompt ends with it
    # If false, the caller gets the raw text, in which only reasoning's special tokens show.
    parsed: bool = True
    reasoning: ReasoningFormat = THINK_TAGS

    def __post_init__(self) -> None:
        if self.tools.required and (calls := self.calls):
            is_bare = calls.bare and self.prefill.lstrip().startswith(calls.bare)
            if is_bare or (calls.marker and calls.marker in self.prefill):
                raise RequestError(
                    "tool_choice asks for a whole call, so the final message cannot start one",
                    "tool_choice",
                )

    @property
    def reasoning_tags(self) -> tuple[str, ...]:
        return () if self.thinking == "never" else (self.reasoning.opening, self.reasoning.closing)

    @property
    def tags(self) -> frozenset[str]:
        """The text that the parser must see, even if it is a special token."""
        tags = [*self.reasoning_tags]
        tags += [self.calls.marker or "", *self.calls.tags] if self.calls else []
        return frozenset(filter(None, tags))

    def rule(self, rules: Rules, answer: str | None) -> str:
        """The reply's grammar rule. `answer` is the rule that its text must match, if any."""
        choices = [] if self.tools.required or not answer else [answer]
        if form := self.calls:
            calls = rules.define(form.rule(rules, self.tools.enforced, self.tools.parallel))
            free = not (answer or self.tools.required)
            if form.bare:
                choices += [f"{rules.tag(form.marker)}? {calls}" if form.marker else calls]
                choices += [rf"/\s*[^\s\{form.bare}](?s:.*)/"] if free else []
            elif form.marker and free:
                choices += [f"{rules.through(form.marker)} {calls}", ANYTHING]
            elif form.marker:
                choices += [f"{rules.tag(form.marker)} {calls}"]
        body = rules.define(" | ".join(choices))
        if self.thinking == "never":
            return body
        thought = rules.through(self.reasoning.closing) + r" /\n{1,2}/?"
        if self.thinking == "maybe":
            thought = "({} {})?".format(rules.through(self.reasoning.opening, r"/\n?/"), thought)
        return f"{thought} {body}"

    def read(self, cursor: Cursor) -> Reading[None]:
        """The reply's parser."""
        if self.thinking != "never" and (
            (yield from cursor.accept(self.reasoning.opening)) or self.thinking == "begun"
        ):
            cursor.in_reasoning = True
            yield from self._read_reasoning(cursor)
            cursor.in_reasoning = False
            yield from cursor.run(SPACE)
        if not (calls := self.calls):
            yield from cursor.prose(Text)
            return
        tools = self.tools.by_name
        if calls.bare and (yield from cursor.attempt(calls.read_bare(cursor, tools))):
            yield from cursor.run(SPACE)
        while marker := (yield from cursor.prose(Text, *filter(None, [calls.marker]))):
            if (yield from cursor.attempt(calls.read(cursor, tools))):
                yield from cursor.run(SPACE)
            else:
                cursor.say(Text, marker)

    def _read_reasoning(self, cursor: Cursor) -> Reading[None]:
        """Models sometimes make their calls before they close the reasoning, or never close it.

        Calls that end the reply are left unread, to count as calls. Any others are only drafts. A
        grammar does not hold inside the reasoning, so under one they all are.
        """
        closing, calls = self.reasoning.closing, self.calls
        markers = [calls.marker] if calls and calls.marker and not self.tools.restricted else []
        yield from cursor.skip(self.reasoning.label)
        yield from cursor.run(SPACE)
        while (tag := (yield from cursor.prose(Thought, closing, *markers))).strip() in markers:
            if calls and (yield from cursor.peek(partial(self._ends_with_calls, calls))):
                rest = cursor.rest.rstrip().removesuffix(closing)
                if closing not in rest:  # or else an unclosed string has swallowed the answer
                    cursor.rest = tag + rest
                    return
            cursor.say(Thought, tag)

    def _ends_with_calls(self, calls: ToolFormat, cursor: Cursor) -> Reading[bool]:
        """Whether a marker is followed by calls alone, and perhaps by the reasoning's closing."""
        while (yield from calls.read(cursor, self.tools.by_name)):
            if not (yield from cursor.accept(str(calls.marker))):
                yield from cursor.accept(self.reasoning.closing)
                yield from cursor.run(SPACE)
                return not cursor.rest
        return False


PLAIN = ReplyForm()


class ReplyParser:
    """Splits one reply into its parts. Space beside a tag is dropped, and all else is kept."""

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._cursor = form, Cursor()
        self._num_calls = 0
        self._reading = form.read(self._cursor)

    @property
    def thinking(self) -> bool:
        return self._cursor.in_reasoning

    def push(self, text: str, last: bool) -> list[Part]:
        cursor = self._cursor
        cursor.rest += text
        cursor.ended = last
        next(self._reading, None)
        parts, cursor.parts = cursor.parts, []
        return parts if self._form.tools.parallel else list(filter(self._wanted_alone, parts))

    def _wanted_alone(self, part: Part) -> bool:
        """Whether a part is kept when parallel calls are off: all but the later calls are."""
        self._num_calls += isinstance(part, Call)
        return self._num_calls < 2 or isinstance(part, Text)
