"""Finds out what a chat template shows of a conversation, by rendering small ones.

Templates drop what they do not know without a word, and their source is no reliable guide.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxllm.errors import RequestError
from jaxllm.text.parts import Arguments, Call
from jaxllm.text.reply import ReplyForm, ReplyParser
from jaxllm.text.tools import FORMATS, json_call
from jaxllm.text.tools.format import ToolFormat
from jaxllm.text.tools.tool import ToolUse

Render = Callable[..., str]  # of the messages and the template's other variables

PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any."}},
    "required": ["key"],
}
TOOLS = ToolUse.parse(
    [{"function": {"name": "probe", "description": "Shown?", "parameters": PARAMETERS}}]
)
ARGUMENTS = {"key": "given"}
USER = {"role": "user", "content": "Asked."}
SYSTEM = {"role": "system", "content": "Told."}
ANSWER = {"role": "assistant", "content": "Answered."}
RESULT = {"role": "tool", "content": "Returned.", "tool_call_id": "probe0001", "name": "probe"}


@dataclass(frozen=True)
class Habits:
    """By default it knows nothing of tools, and the model is asked for calls as Hermes writes."""

    refuses_system: bool
    shows_system: bool
    shows_later_system: bool  # in its place
    calls: ToolFormat = FORMATS["hermes"][0]
    shows_tools: bool = False
    shows_results: bool = False
    most_calls: float = 0  # that it shows of one message
    wants_strings: bool = False  # for a call's arguments


def find_habits(render: Render, knows: Callable[[str], bool], parser: str) -> Habits:
    """`knows` says whether the template or the vocabulary has a tag. `parser` is a key or auto."""
    trial = _Trial(render)
    needs_tools = not trial.text([USER])
    first = trial.text([SYSTEM, USER], needs_tools)
    later = trial.text([USER, ANSWER, SYSTEM, USER], needs_tools).partition("Answered.")[2]
    plain = Habits(not first, "Told." in first, "Told." in later)

    candidates = FORMATS.get(parser) or [form for forms in FORMATS.values() for form in forms]
    signed = [form for form in candidates if (sign := form.sign or form.marker) and knows(sign)]
    habits = replace(plain, shows_tools="Shown?" in trial.text([USER], with_tools=True))
    # A template writes a past call as the model does, so the right format reads it back.
    for arguments in (ARGUMENTS, json_call.dumps(ARGUMENTS)):
        written = trial.reply(_calling(arguments))
        unsigned = [form for form in candidates if not form.sign]
        if calls := next((form for form in signed + unsigned if _reads(form, written)), None):
            most = math.inf if trial.reply(_calling(arguments, 2)).count("given") == 2 else 1
            habits = replace(habits, most_calls=most, wants_strings=isinstance(arguments, str))
            break
    else:
        arguments = ARGUMENTS
        foreign = "given" in trial.reply(_calling(arguments))
        if parser == "auto" and (foreign or not signed):
            return plain
        calls = signed[0] if signed else candidates[-1]
    result = trial.text([USER, _calling(arguments), RESULT], with_tools=True)
    knows_tools = habits.shows_tools or habits.most_calls > 0
    return replace(habits, calls=calls, shows_results=knows_tools and "Returned." in result)


@dataclass(frozen=True)
class _Trial:
    render: Render

    def text(self, messages: Sequence[Any], with_tools: bool = False, prompt: bool = True) -> str:
        tools = [tool.definition for tool in TOOLS.offered] if with_tools else None
        try:
            return self.render(messages, tools=tools, add_generation_prompt=prompt)
        except RequestError:
            return ""

    def reply(self, message: Any) -> str:
        """What the model would have written for it."""
        prompt, whole = self.text([USER], True), self.text([USER, message], True, prompt=False)
        while not whole.startswith(prompt):  # a prompt may end with a tag that history lacks
            prompt = prompt[: prompt.rstrip("\n").rfind("\n") + 1]
        return whole.removeprefix(prompt)


def _calling(arguments: Any, count: int = 1) -> dict[str, Any]:
    function = {"name": "probe", "arguments": arguments}
    calls = [{"id": "probe0001", "type": "function", "function": function}] * count
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _reads(calls: ToolFormat, text: str) -> bool:
    parts = ReplyParser(ReplyForm("maybe", TOOLS, calls)).push(text, last=True)
    arguments = "".join(part.text for part in parts if isinstance(part, Arguments))
    return Call("probe") in parts and json_call.loads(arguments) == ARGUMENTS
