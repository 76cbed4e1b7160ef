"""Advances a grammar matcher through an assistant prefill: the text that a reply continues."""

import re
import time
from collections.abc import Callable

from llguidance import LLMatcher

from jaxllm.errors import RequestError

SECONDS = 0.5  # an ambiguous grammar takes time that grows with the cube of the text
STRING = r'"(?:[^"\\]|\\.?)*+"?'
OPENING, BRACKET = re.compile(r"[{\[]"), re.compile(rf"{STRING}|([{{\[])|([}}\]])")
SPACE = re.compile(rf"({STRING})|\s+")


def follow(
    matcher: LLMatcher, tokenize: Callable[[str], list[int]], prefill: str, is_json: bool
) -> LLMatcher:
    """Returns a matcher that has consumed the prefill, or the JSON that is open in it.

    A prefill that cannot start the answer, such as "Answer: ", leaves the matcher at its start.
    """
    starts, opened = [prefill, prefill.lstrip()], _open_json(prefill) if is_json else None
    if opened:  # a client's white space may be more than the model would be allowed
        starts += [opened, SPACE.sub(lambda match: match[1] or " ", opened)]
    deadline = time.thread_time() + SECONDS
    for start in dict.fromkeys(starts):
        going_on = matcher.deep_copy()
        for token in tokenize(start):  # one at a time, since each call holds the GIL
            if time.thread_time() > deadline:
                message = f"the grammar takes over {SECONDS} s to read the final message"
                raise RequestError(message, "messages")
            if not going_on.try_consume_tokens([token]):
                break
        else:
            return going_on
    if opened:
        message = "the final message opens JSON that the schema does not allow to go on"
        raise RequestError(message, "messages")
    return matcher


def _open_json(text: str) -> str | None:
    """The text from its outermost unclosed bracket on, or None if all are closed."""
    at = 0
    while opening := OPENING.search(text, at):
        depth = 0
        for match in BRACKET.finditer(text, opening.start()):
            if not (depth := depth + bool(match[1]) - bool(match[2])):
                at = match.end()
                break
        else:
            return text[opening.start() :]
    return None
