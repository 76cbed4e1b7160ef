"""A reply in Harmony, the format of gpt-oss: a row of messages, each with a header.

The header names a channel. `analysis` holds the reasoning and `final` the answer. `commentary`
holds a remark before a call, or the call itself if the header also names a recipient.
"""

import functools
import re
from dataclasses import dataclass

from jaxllm.text.cursor import SPACE, Cursor, Reading
from jaxllm.text.grammar.rules import ANYTHING, Rules
from jaxllm.text.parts import Arguments, Call, Text, Thought
from jaxllm.text.reasoning import HARMONY, ReasoningFormat
from jaxllm.text.reply import ReplyForm
from jaxllm.text.tools.harmony import CHANNEL, ENDINGS, MESSAGE, NEXT, TAGS

RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")


@dataclass(frozen=True)
class ChannelForm(ReplyForm):
    """If `thinking` is "never", the prompt ends inside the answer, and otherwise in a header."""

    reasoning: ReasoningFormat = HARMONY

    @property
    def reasoning_tags(self) -> tuple[str, ...]:
        return TAGS

    def rule(self, rules: Rules, answer: str | None) -> str:
        def rest_of_message() -> str:
            return f"{rules.through(HARMONY.closing)} {rules.literal(NEXT)}"

        text = None if self.tools.required else answer or ANYTHING
        call = self.calls.rule(rules, self.tools.enforced, parallel=False) if self.calls else None
        if self.thinking == "never":
            return rules.either(text, call and f"{rest_of_message()} {call}")
        if call and text == ANYTHING:
            remark = rules.literal(f"{CHANNEL}commentary{MESSAGE}")
            call = f"({remark} {rest_of_message()})? {call}"
        final = text and f"{rules.literal(f'{CHANNEL}final{MESSAGE}')} {text}"
        return (
            f"({rules.literal(HARMONY.opening)} {rest_of_message()})? {rules.either(final, call)}"
        )

    def read(self, cursor: Cursor) -> Reading[None]:
        channel_of_last = None
        if self.thinking == "never":
            yield from cursor.prose(Text, *ENDINGS)
        while True:
            header, found = yield from cursor.whole_text(MESSAGE)
            if not found:  # it was cut short, or the model has not kept to the format
                cursor.say(Text, "" if any(tag in header for tag in TAGS) else header)
                return
            recipient = RECIPIENT.search(header)
            if name := self._function(recipient):
                cursor.emit(Call(name))
                yield from cursor.run(SPACE)
                yield from cursor.until(functools.partial(cursor.say, Arguments), *ENDINGS)
                continue
            # What is sent to a tool that nobody offered is not for the user either.
            cursor.in_reasoning = bool(recipient) or f"{CHANNEL}analysis" in header
            kind: type[Thought] | type[Text] = Thought if cursor.in_reasoning else Text
            cursor.say(kind, "\n\n" if kind is channel_of_last else "")
            yield from cursor.prose(kind, *ENDINGS)
            cursor.in_reasoning, channel_of_last = False, kind

    def _function(self, recipient: re.Match[str] | None) -> str | None:
        """The function that a message calls. Models sometimes leave out its namespace."""
        if recipient and self.calls and (recipient[1] or recipient[2] in self.tools.by_name):
            return recipient[2]
        return None
