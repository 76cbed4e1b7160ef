"""The form of a chat's reply: reasoning, then text or tool calls.

One ReplyForm gives both the reply's parser and its grammar, so the two always agree.
"""

from dataclasses import dataclass, field

from jaxllm.errors import RequestError
from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar.rules import ANYTHING, Rules
from jaxllm.text.parts import END_THINK, THINK, Call, Part, Text, Thinking, Thought
from jaxllm.text.tools.format import ToolFormat
from jaxllm.text.tools.tool import ToolUse


@dataclass(frozen=True)
class ReplyForm:
    thinking: Thinking = "never"
    tools: ToolUse = field(default_factory=ToolUse)
    calls: ToolFormat | None = None  # the format of tool calls, if there are tools
    prefill: str = ""  # the start of the answer, if the prompt ends with it
    # if false, the caller gets the model's raw text, and special tokens stay hidden
    parsed: bool = True

    def __post_init__(self) -> None:
        if self.tools.required and (calls := self.calls):
            is_bare = calls.bare and self.prefill.lstrip().startswith(calls.bare)
            if is_bare or (calls.marker and calls.marker in self.prefill):
                raise RequestError(
                    "tool_choice asks for a whole call, so the final message cannot start one",
                    "tool_choice",
                )

    @property
    def tags(self) -> frozenset[str]:
        """The text that the parser must see, even if it is a special token."""
        tags = [] if self.thinking == "never" else [THINK, END_THINK]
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
        thought = rules.through(END_THINK) + r" /\n{1,2}/?"
        if self.thinking == "maybe":
            thought = "({} {})?".format(rules.through(THINK, r"/\n?/"), thought)
        return f"{thought} {body}"


PLAIN = ReplyForm()


class ReplyParser:
    """Splits one reply into its parts. Space beside a tag is dropped, and all else is kept."""

    def __init__(self, form: ReplyForm) -> None:
        self.thinking = False
        self._form, self._cursor = form, Cursor()
        self._num_calls = 0
        self._reading = self._read()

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

    def _read(self) -> Reading[None]:
        form, cursor = self._form, self._cursor
        if form.thinking != "never" and (
            (yield from cursor.accept(THINK)) or form.thinking == "begun"
        ):
            self.thinking = True
            yield from cursor.run(SPACE)
            yield from cursor.prose(Thought, END_THINK)
            self.thinking = False
            yield from cursor.run(SPACE)
        if not (calls := form.calls):
            yield from cursor.prose(Text, None)
            return
        names = {tool.name for tool in form.tools.allowed}
        if calls.bare and (yield from cursor.attempt(calls.read(cursor, names))):
            yield from cursor.run(SPACE)
        while marker := (yield from cursor.prose(Text, calls.marker)):
            if (yield from cursor.attempt(calls.read(cursor, None))):
                yield from cursor.run(SPACE)
            else:
                cursor.say(Text, marker)
