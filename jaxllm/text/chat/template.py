"""Finds a checkpoint's chat template, and turns a chat into a prompt and the form of its reply."""

import functools
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import jinja2

from jaxllm.errors import JaxllmError, RequestError, first_line
from jaxllm.files import read_json, read_text
from jaxllm.text.channels import ChannelForm
from jaxllm.text.chat import fitting, messages
from jaxllm.text.chat.capabilities import (
    TemplateCapabilities,
    drops_text,
    probe_capabilities,
    sample_text,
)
from jaxllm.text.chat.control_tokens import Escaper
from jaxllm.text.chat.jinja import ENVIRONMENT
from jaxllm.text.chat.messages import IMAGE, Messages, as_parts, has_image
from jaxllm.text.reasoning import HARMONY, REASONING_FORMATS, THINK_TAGS, ReasoningFormat, Thinking
from jaxllm.text.reply import ReplyForm
from jaxllm.text.tools.harmony import Harmony
from jaxllm.text.tools.tool import ToolUse

TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# The built-in templates in templates/, each with its stop strings: the text that a model writes
# when it goes on to another turn.
BUILT_IN = {
    "llama-2": ("[INST]",),
    "chatml": ("<|im_end|>", "<|im_start|>"),
    "vicuna": ("USER:",),
    "alpaca": ("\n### Instruction:", "\n### Response:"),
    "plain": ("\nUser:", "\nAssistant:", "\nSystem:"),
}
CUT = "\ue000cut\ue000"  # marks the end of a message that is to be continued
RENDER_SECONDS = 10  # some templates take time that grows with the square of the messages


class RefusedError(RequestError):
    """The template itself has raised an error."""


@dataclass(frozen=True)
class Chat:
    """A conversation, with everything else in a request that shapes its prompt."""

    messages: Messages | str  # a string is used as the prompt, with no template
    tools: ToolUse = field(default_factory=ToolUse)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    # by default true, unless the final message is continued
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if self.add_generation_prompt and self.continue_final_message:
            message = "add_generation_prompt and continue_final_message cannot both be true"
            raise RequestError(message, "continue_final_message")
        for name in self.variables.keys() & {"messages", "tools"}:
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")

    @property
    def has_images(self) -> bool:
        return not isinstance(self.messages, str) and any(map(has_image, self.messages))


class _Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens
        self.quoted = frozenset(re.findall(r"""['"](\w+)(?=['"])""", source))  # includes its roles
        self._template = ENVIRONMENT.from_string(source)

    def check(self) -> None:
        if self._content_form is None:
            raise RequestError(
                "the chat template does not show a message's text: it must write each `content` "
                "in `messages`; give --chat-template another"
            )

    def render(self, messages: Messages, /, **variables: Any) -> str:
        return self._render(self._content_form == "parts", messages, **variables)

    @functools.cached_property
    def _content_form(self) -> Literal["text", "parts"] | None:
        """The form of `content` that the template shows, or None if it shows neither.

        The templates of models that also take images may show only a list of parts.
        """
        if not drops_text(functools.partial(self._render, False)):
            return "text"
        return None if drops_text(functools.partial(self._render, True)) else "parts"

    def _render(self, needs_parts: bool, messages: Messages, /, **variables: Any) -> str:
        messages = [
            {**m, "content": as_parts(m["content"])} if needs_parts or IMAGE in m["content"] else m
            for m in messages
        ]
        given = {**self._special_tokens, "documents": None, **variables, "messages": messages}
        deadline, pieces = time.thread_time() + RENDER_SECONDS, []
        try:
            for count, piece in enumerate(self._template.generate(given)):
                pieces.append(piece)
                if not count % 16 and time.thread_time() > deadline:
                    break
            else:
                return "".join(pieces)
        except Exception as error:  # a template is a program, and may fail in any way
            raise RefusedError(
                f"the chat template refused the messages: {first_line(error)}", "messages"
            ) from None
        message = f"the chat template takes over {RENDER_SECONDS} s for so many messages"
        raise RequestError(message, "messages")


@dataclass(frozen=True)
class ChatTemplate:
    """A checkpoint's chat template, and the separate one for tool use that some have."""

    default: _Template | None
    for_tools: _Template | None
    stops: tuple[str, ...]  # the stop strings of a built-in template
    has_token: Callable[[str], bool]
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"

    @classmethod
    def find(
        cls,
        folder: Path,
        tokenizer_config: Mapping[str, Any],
        special_tokens: Mapping[str, str],
        has_token: Callable[[str], bool],
        override: Path | None = None,
    ) -> Self:
        """Takes `override`, else the .jinja file, else the template in either JSON file."""
        jinja_file, json_file, tool_file = (folder / name for name in TEMPLATE_FILES)
        source: Any
        stops: tuple[str, ...] = ()
        if override and not override.is_file():
            if str(override) not in BUILT_IN:
                raise JaxllmError(
                    f"--chat-template {override} is neither a file nor one of {', '.join(BUILT_IN)}"
                )
            stops = BUILT_IN[str(override)]
            override = Path(__file__).with_name("templates") / f"{override}.jinja"
        if override or jinja_file.exists():
            source = read_text(override or jinja_file)
        else:
            source = read_json(json_file, optional=True).get("chat_template")
            source = source or tokenizer_config.get("chat_template")
        try:
            named = {"default": source}
            if isinstance(source, list):
                named = {entry["name"]: entry["template"] for entry in source}
            elif not override and tool_file.exists():
                named["tool_use"] = read_text(tool_file)
            default, for_tools = (
                _Template(named[name], special_tokens) if named.get(name) else None
                for name in ("default", "tool_use")
            )
            return cls(default, for_tools or default, stops, has_token)
        except (jinja2.TemplateSyntaxError, KeyError, TypeError) as error:
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise JaxllmError(
                f"the chat template of {override or folder} is invalid{line}: {first_line(error)}"
            ) from None

    def check(self) -> None:
        """Raises if a template would leave the user's text out of every prompt."""
        for template in filter(None, (self.default, self.for_tools)):
            template.check()

    def render(
        self, chat: Chat, escaper: Escaper | None = None, unescaped: str | None = None
    ) -> tuple[str, ReplyForm]:
        """With an `escaper`, the client's texts are escaped wherever they go.

        `unescaped` is the chat's prompt without that. If escaping changes none of the template's
        inputs, it is returned and the template does not run again.
        """
        if isinstance(chat.messages, str):
            prompt, prefill = chat.messages, ""
        else:
            try:
                prompt, prefill = self._render_messages(chat, chat.messages, escaper, unescaped)
            except RecursionError:
                raise RequestError("the chat is nested too deeply", "messages") from None
        calls = self._capabilities(self.require(True)).calls if chat.tools.offered else None
        reasoning = HARMONY if isinstance(calls, Harmony) else self._reasoning
        if reasoning is HARMONY:
            is_open = prefill or prompt.endswith(HARMONY.before_answer)
            return prompt, ChannelForm("never" if is_open else "maybe", chat.tools, calls, prefill)
        thinking = _thinking(reasoning, prompt, prefill) if reasoning else "never"
        reasoning = reasoning or THINK_TAGS
        answer = "" if thinking == "begun" else prefill.rpartition(reasoning.closing)[2]
        return prompt, ReplyForm(thinking, chat.tools, calls, answer, reasoning=reasoning)

    def written(self) -> str:
        """A text that contains every tag that the templates write, or that `fitting` adds."""
        texts = []
        for template in filter(None, (self.default, self.for_tools)):
            texts += [template.source, sample_text(template.render)]
        if self.for_tools:
            capabilities = self._capabilities(self.for_tools)
            texts.append(fitting.example_call(capabilities))
            texts.append("" if capabilities.shows_results else fitting.RESULT)
        return "\n".join(texts)

    def _render_messages(
        self, chat: Chat, given: Messages, escaper: Escaper | None, unescaped: str | None
    ) -> tuple[str, str]:
        """Returns the prompt, and the text of the final message if the reply continues it."""
        tools = [tool.definition for tool in chat.tools.offered]
        template = self.require(bool(tools))
        template.check()
        capabilities, variables = self._capabilities(template), dict(chat.variables)
        plain = messages.check(given, template.quoted)
        prefill = plain[-1]["content"] if chat.continue_final_message else ""
        if escaper:
            before = plain, tools, variables
            plain = [messages.escape(message, escaper) for message in plain]
            tools, variables = escaper.escape([tools, variables])
            if unescaped is not None and (plain, tools, variables) == before:
                return unescaped, prefill
        documents = variables.get("documents")
        if not fitting.shows_documents(documents, capabilities):
            variables.pop("documents", None)
        opens = chat.add_generation_prompt is not False and not chat.continue_final_message
        variables = {"add_generation_prompt": opens} | variables
        shown = tools if tools and capabilities.shows_tools else None

        def fit(own: list[messages.Message]) -> list[messages.Message]:
            return fitting.fit(own, tools, documents, capabilities)

        def render(own: list[messages.Message]) -> str:
            if chat.continue_final_message:
                own = [*own[:-1], own[-1] | {"content": own[-1]["content"] + CUT}]
            return template.render(own, tools=shown, **variables)

        fitted = fit(plain)
        try:
            prompt = render(fitted)
        except RefusedError:
            # It is done twice, since fitting may turn a call into text, and so strand its result.
            if (alternating := fitting.alternating(fit(fitting.alternating(plain)))) == fitted:
                raise
            prompt = render(alternating)
        if chat.continue_final_message:
            prompt, found, _ = prompt.rpartition(CUT)
            if not found:
                message = "the chat template does not show the final message's text"
                raise RequestError(message, "continue_final_message")
        return prompt, prefill

    def require(self, with_tools: bool = False) -> _Template:
        if template := self.for_tools if with_tools else self.default:
            return template
        raise RequestError(
            "this model has no chat template; use completions, or give --chat-template a "
            f"Jinja file or one of {', '.join(BUILT_IN)}"
        )

    @functools.cached_property
    def _capabilities(self) -> Callable[[_Template], TemplateCapabilities]:
        return functools.cache(
            lambda t: probe_capabilities(t.render, self._knows, self.tool_call_parser)
        )

    @functools.cached_property
    def _reasoning(self) -> ReasoningFormat | None:
        """The format whose tags the template has, or else the vocabulary."""
        if self.reasoning_parser != "auto":
            return REASONING_FORMATS.get(self.reasoning_parser)
        signs = {form.sign or form.closing: form for form in REASONING_FORMATS.values()}
        found = [form for sign, form in signs.items() if self._writes(sign)]
        # Harmony is a layout of the whole chat, so under another template it does not hold.
        found += [own for sign, own in signs.items() if own is not HARMONY and self.has_token(sign)]
        return next(iter(found), None)

    def _knows(self, tag: str) -> bool:
        return self.has_token(tag) or self._writes(tag)

    def _writes(self, tag: str) -> bool:
        return bool(self.for_tools and tag in self.for_tools.source)


def _thinking(tags: ReasoningFormat, prompt: str, reply_so_far: str) -> Thinking:
    ending = prompt.rstrip()
    is_open = reply_so_far.rfind(tags.opening) > reply_so_far.rfind(tags.closing)
    if is_open or ending.endswith(tags.opening + tags.label):
        return "begun"
    return "never" if reply_so_far or ending.endswith(tags.closing) else "maybe"
