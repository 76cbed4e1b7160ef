"""`jaxllm chat`."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxllm.cli.arguments import EngineFlags, ModelName
from jaxllm.errors import JaxllmError, RequestError
from jaxllm.options import EngineOptions
from jaxllm.request.params import SamplingParams

if TYPE_CHECKING:
    from jaxllm.engine.engine import Engine

HELP = "/clear starts again, and /exit or Ctrl-D leaves. Ctrl-C stops a reply. \\ continues a line."
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with these, text could steer the terminal


def chat(
    model: ModelName,
    /,
    *,
    system_prompt: str | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    max_tokens: int | None = None,
    seed: int | None = None,
    options: EngineFlags = EngineOptions(),  # noqa: B008
) -> None:
    """Chat with a model in the terminal. Only the replies go to standard output.

    Parameters
    ----------
    system_prompt
        The first message of every conversation.
    temperature
        0 is greedy. By default, the model's own.
    top_p
        Draw from the likeliest tokens whose probabilities reach this.
    max_tokens
        The most tokens in a reply.
    seed
        The same seed and conversation give the same reply.
    """
    params = SamplingParams(temperature=temperature, top_p=top_p, max_tokens=max_tokens, seed=seed)
    if len(options.adapters) > 1:
        raise JaxllmError("jaxllm chat takes one adapter in --lora-modules")
    from jaxllm.engine.startup import start_engine

    engine = start_engine(model, replace(options, max_num_seqs=1, language_model_only=True))
    engine.requests.check_generates()
    engine.requests.chat_template.require()
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    messages = opening
    for line in _lines():
        if line == "/exit":
            return
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            if text := _reply(engine, asked, params):
                messages = [*asked, {"role": "assistant", "content": text}]
        except RequestError as error:
            if not sys.stdin.isatty():
                raise
            _aside(f"{error} (/clear starts again)\n")


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
        _aside(f"{HELP}\n")
    while True:
        try:
            line = input("\n> " if interactive else "")
            while line.endswith("\\"):
                line = f"{line[:-1]}\n{input('  ' if interactive else '')}"
        except EOFError:
            _aside("\n" if interactive else "")
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            continue
        if line.strip():
            yield line.strip()


def _reply(engine: "Engine", messages: list[dict[str, str]], params: SamplingParams) -> str:
    from jaxllm.engine import foreground
    from jaxllm.text.chat.template import Chat
    from jaxllm.text.parts import Text, Thought
    from jaxllm.text.reply import ReplyParser

    factory = engine.requests
    prompt, form = factory.encode_chat(Chat(messages))
    adapter = next(iter(factory.adapters), None)
    (request,) = factory.create_all([prompt], factory.for_chat(params), form=form, adapter=adapter)
    parser, text, gap, times = ReplyParser(form), "", "", []
    try:
        with contextlib.closing(foreground.run(engine, [request])) as deltas:
            for delta in deltas:
                times.append(time.monotonic())
                for part in parser.push(delta.text, last=delta.finish_reason is not None):
                    if isinstance(part, Thought):
                        _aside(part.text)
                        gap = "\n\n"
                    elif isinstance(part, Text):
                        _aside(gap)
                        print(CONTROL.sub("", part.text), end="", flush=True)
                        text, gap = text + part.text, ""
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if request.error:
        raise request.error
    if len(times) > 1 and sys.stdin.isatty():
        ending = {"length": ", cut off at the limit", "abort": ", stopped"}
        speed = (len(times) - 1) / (times[-1] - times[0])
        _aside(
            f"{len(times)} tokens, {speed:.1f} tokens/s{ending.get(request.finish_reason, '')}\n"
        )
    return text


def _aside(text: str) -> None:
    """Writes reasoning or a note to standard error, dimmed."""
    text = CONTROL.sub("", text)
    dimmed = f"\x1b[2m{text}\x1b[0m" if text and sys.stderr.isatty() else text
    print(dimmed, end="", file=sys.stderr, flush=True)
