"""Turns what the model cannot take in a history into short text that it can see.

An agent sends its whole history with every request, so one item that was refused would end its
session. Only the last message of a request with no tools is held to what the model can take: that
is a person's new question, who should hear that the model cannot read their file.
"""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.api.jobs.job import Json
from jaxllm.text.chat.messages import IMAGE_TYPES, OPTIONAL

MOST_CHARACTERS = 500
MOST_ENTRIES, MOST_LEVELS = 16, 4  # of an item's JSON, so that a large one costs no more
# Fields that mean nothing to a model.
OPAQUE = re.compile(
    r"(.*_)?(id|data|signature|fingerprint)|encrypted_.*|cache_control|citations|caller|execution"
)
ENCODED = re.compile(r"data:|[\w+/=-]{200}")


def describe(item: Mapping[str, Any]) -> str:
    """Such as `[web_search_call {"action": {"query": "tides"}}]`. A text is given in full."""
    kind = str(item.get("type"))[:64]
    if (text := _own_text(item)) is not None:
        title = item.get("title")
        return f"[{kind}{f': {title}' if isinstance(title, str) else ''}]\n{text}"
    fields = _readable({name: value for name, value in item.items() if name != "type"}, MOST_LEVELS)
    details = f" {json.dumps(fields, ensure_ascii=False)}" if fields else ""
    return f"[{kind}{details[:MOST_CHARACTERS]}{'...' * (len(details) > MOST_CHARACTERS)}]"


def lenient(content: Any, may_have_images: bool = True) -> Any:
    """Returns a message's content, in which no part can get the request refused."""
    if not isinstance(content, list):
        return content
    return [_lenient_part(part, may_have_images) for part in content]


def has_own_text(item: Mapping[str, Any]) -> bool:
    return _own_text(item) is not None


def _lenient_part(part: Any, may_have_images: bool) -> Any:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        return part
    if kind in IMAGE_TYPES and may_have_images:
        return part | {OPTIONAL: True}
    is_text = isinstance(part.get("text", part.get("refusal")), str)
    return part if is_text else {"type": "text", "text": describe(part)}


def _own_text(item: Mapping[str, Any]) -> str | None:
    """That of a plain-text document, a search result, a summary, or another agent's message."""
    source = item.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        content = source.get("data", source.get("content"))
    elif item.get("type") in ("search_result", "compaction", "agent_message"):
        content = item.get("content")
    else:
        return None
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else None


def _readable(value: Any, levels: int) -> Any:
    if isinstance(value, str):
        return None if ENCODED.match(value) else value[:MOST_CHARACTERS]
    if not isinstance(value, list | dict):
        return value
    if not levels:
        return None
    if isinstance(value, list):
        return list(filter(None, (_readable(entry, levels - 1) for entry in value[:MOST_ENTRIES])))
    named = itertools.islice(value.items(), MOST_ENTRIES)
    own: Json = {k: _readable(v, levels - 1) for k, v in named if not OPAQUE.fullmatch(k[:64])}
    return {name: entry for name, entry in own.items() if entry not in (None, "", [], {})}
