"""Probes a chat template's capabilities by rendering small conversations with it.

Templates silently drop what they do not know, and their source does not reliably say what.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxllm.errors import RequestError
from jaxllm.text.channels import ChannelForm
from jaxllm.text.parts import Arguments, Call
from jaxllm.text.reply import ReplyForm, ReplyParser
from jaxllm.text.tools import ALL_FORMATS, FORMATS, json_call
from jaxllm.text.tools.format import ToolFormat
from jaxllm.text.tools.harmony import Harmony
from jaxllm.text.tools.tool import ToolUse

Render = Callable[..., str]  # takes the messages and the template's other variables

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
DOCUMENT = {"title": "Title", "text": "Documented.", "content": "Contained."}
CALL_ID = "probe0001"
RESULT = {"role": "tool", "content": "Returned.", "tool_call_id": CALL_ID, "name": "probe"}


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a chat template shows of a conversation.

    The defaults describe a template that knows nothing of tools. Its model is asked to write calls
    in the Hermes format.
    """

    refuses_system: bool
    shows_system: bool
    shows_later_system: bool  # whether a later system message is shown where it stands
    # Some templates show the system prompt only inside a user's turn that ends the chat.
    needs_user_last: bool = False
    named_roles: frozenset[str] = frozenset()  # the roles whose `name` is shown
    document_keys: frozenset[str] = frozenset()  # the keys in which it looks for a document's text
    calls: ToolFormat = FORMATS["hermes"][0]
    shows_tools: bool = False
    shows_results: bool = False
    needs_call_before_result: bool = False
    reads_thinking: bool = False  # whether it looks for a turn's reasoning under that key
    takes_user_after_result: bool = True  # with no assistant turn between the two
    max_calls: float = 0  # how many tool calls of one message it shows
    wants_strings: bool = False  # whether a call's arguments must be a JSON string, not an object


def probe_capabilities(
    render: Render, knows: Callable[[str], bool], parser: str
) -> TemplateCapabilities:
    """Finds what a template shows, and the format in which it writes tool calls.

    `knows` says whether the template or the vocabulary has a tag. `parser` is the value of
    --tool-call-parser.
    """
    prober = _Prober(render)
    needs_tools = not prober.text([USER])
    first = prober.text([SYSTEM, USER], needs_tools)
    later = prober.text([USER, ANSWER, SYSTEM, USER], needs_tools).partition("Answered.")[2]
    answered = prober.text([SYSTEM, USER, ANSWER], needs_tools, prompt=False)
    turns = [SYSTEM, USER, ANSWER, USER] if first else [USER, ANSWER, USER]
    named = prober.text([turn | {"name": f"{turn['role']}_name"} for turn in turns], needs_tools)
    documented = prober.text([USER], needs_tools, documents=[DOCUMENT])
    plain = TemplateCapabilities(
        refuses_system=not first,
        shows_system="Told." in first,
        shows_later_system="Told." in later,
        needs_user_last="Told." in first and bool(answered) and "Told." not in answered,
        named_roles=frozenset(t["role"] for t in turns if f"{t['role']}_name" in named),
        document_keys=frozenset(key for key in ("text", "content") if DOCUMENT[key] in documented),
    )

    candidates = FORMATS.get(parser) or ALL_FORMATS
    signed = [form for form in candidates if (sign := form.sign or form.marker) and knows(sign)]
    capabilities = replace(plain, shows_tools="Shown?" in prober.text([USER], with_tools=True))
    # A template writes a past call as the model does, so the right format reads it back.
    for arguments in (ARGUMENTS, json_call.dumps(ARGUMENTS)):
        unsigned = [form for form in candidates if not form.sign]
        readers = (form for form in signed + unsigned if prober.reads_back(form, arguments))
        if calls := next(readers, None):
            most = math.inf if prober.reply(_calling(arguments, 2)).count("given") == 2 else 1
            wants_strings = isinstance(arguments, str)
            capabilities = replace(capabilities, max_calls=most, wants_strings=wants_strings)
            break
    else:
        arguments = ARGUMENTS
        foreign = "given" in prober.reply(_calling(arguments))
        if parser == "auto" and (foreign or not signed):
            return plain
        calls = signed[0] if signed else candidates[-1]
    called = [USER, _calling(arguments), RESULT]
    knows_tools = capabilities.shows_tools or capabilities.max_calls > 0
    shows_results = knows_tools and "Returned." in prober.text(called, with_tools=True)
    if shows_results and not prober.text([*called, USER], with_tools=True):
        capabilities = replace(capabilities, takes_user_after_result=False)
    if shows_results and "Returned." not in prober.text([USER, ANSWER, RESULT], with_tools=True):
        capabilities = replace(capabilities, needs_call_before_result=capabilities.max_calls > 0)
    if "Thought." in prober.reply(_calling(arguments) | {"thinking": "Thought."}):
        capabilities = replace(capabilities, reads_thinking=True)
    return replace(capabilities, calls=calls, shows_results=shows_results)


def drops_text(render: Render) -> bool:
    """Whether the template renders a user's turn without its text.

    A template that raises does not count, since its own error will tell the client more.
    """
    try:
        return "asked" not in render([USER], tools=None, add_generation_prompt=True).lower()
    except RequestError:
        return False


def sample_text(render: Render) -> str:
    """The text that the template writes around each kind of turn.

    This includes tags that it builds from pieces, which a search of its source would miss.
    """
    prober = _Prober(render)
    chats = [SYSTEM, USER], [USER, ANSWER, USER], [USER, _calling(ARGUMENTS), RESULT]
    return "".join(prober.text(chat, with_tools) for chat in chats for with_tools in (False, True))


@dataclass(frozen=True)
class _Prober:
    render: Render

    def text(
        self, messages: Sequence[Any], with_tools: bool = False, prompt: bool = True, **more: Any
    ) -> str:
        tools = [tool.definition for tool in TOOLS.offered] if with_tools else None
        try:
            return self.render(messages, tools=tools, add_generation_prompt=prompt, **more)
        except RequestError:
            return ""

    def reply(self, message: Any) -> str:
        """The text that the model would have generated for this assistant message."""
        prompt, whole = self.text([USER], True), self.text([USER, message], True, prompt=False)
        while not whole.startswith(prompt):  # a prompt may end with a tag that history lacks
            prompt = prompt[: prompt.rstrip("\n").rfind("\n") + 1]
        return whole.removeprefix(prompt)

    def reads_back(self, calls: ToolFormat, arguments: Any) -> bool:
        """Whether a format's parser finds the call that the template writes."""
        text = self.reply(_calling(arguments, call_id=calls.call_id(CALL_ID, "probe", 0)))
        form = (ChannelForm if isinstance(calls, Harmony) else ReplyForm)("maybe", TOOLS, calls)
        parts = ReplyParser(form).push(text, last=True)
        found = "".join(part.text for part in parts if isinstance(part, Arguments))
        return Call("probe") in parts and json_call.loads(found) == ARGUMENTS


def _calling(arguments: Any, count: int = 1, call_id: str = CALL_ID) -> dict[str, Any]:
    function = {"name": "probe", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}] * count
    return {"role": "assistant", "content": "", "tool_calls": calls}
