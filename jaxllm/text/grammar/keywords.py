"""Finds the keywords of a JSON schema that llguidance cannot enforce, by trying each alone."""

import functools
import json
import re
import time
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher

from jaxllm.errors import RequestError

# llguidance skips unknown keywords itself, but fails on an unusual value of one of these. Each maps
# to the type that it applies to.
VALUE_KEYWORDS = {
    **dict.fromkeys(("pattern", "minLength", "maxLength"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "number"),
    "multipleOf": "number",
    "type": None,
}
SECONDS = 2  # for checking one schema; keywords that are left after that go unchecked
MAX_REPEATS = 100_000
NOT_STRICT = "; with `strict: false`, what cannot be enforced is left out"
# Matches an escape or a character class, a parenthesis, or a repetition's minimum count.
REGEX_PART = re.compile(
    r"\\[pPxu]\{\w*\}|\\.|\[(?:\\.|[^\]\\\[])*+\]|([()])|\{ *(\d{1,20})[ ,\d]*\}"
)


class RepeatError(RequestError):
    """A pattern repeats too often. The caller knows where it came from, and adds the way out."""


def prune(nodes: Iterable[dict[str, Any]], lenient: bool) -> None:
    """Deletes unknown formats, which are only annotations.

    If `lenient`, it also deletes every other keyword that would fail to compile.
    """
    deadline = time.thread_time() + SECONDS
    for node in nodes:
        if "format" in node and not _compiles({"type": "string", "format": node["format"]}):
            del node["format"]
        if not lenient:
            check_repeats(str(node.get("pattern")))
            continue
        for key in [key for key in node.keys() - {"const", "default"} if node[key] is None]:
            del node[key]
        if str(node.get("$ref")).startswith(("http:", "https:", "file:")):  # nothing is fetched
            del node["$ref"]
        if _least_repeats(str(node.get("pattern"))) > MAX_REPEATS:
            del node["pattern"]
        if time.thread_time() < deadline:
            _prune_values(node)


def check_repeats(pattern: str) -> None:
    """Refuses a pattern that forces a huge text, which llguidance would build for each token."""
    if _least_repeats(pattern) > MAX_REPEATS:
        raise RepeatError(f"cannot enforce a pattern that must repeat over {MAX_REPEATS:,} times")


def _prune_values(node: dict[str, Any]) -> None:
    for key in node.keys() & VALUE_KEYWORDS:
        kind = "integer" if node.get("type") == "integer" else VALUE_KEYWORDS[key]
        if not _compiles({"type": kind, key: node[key]}):
            del node[key]
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and not all(_compiles({"pattern": p}) for p in patterns):
        del node["patternProperties"]
        node["additionalProperties"] = True


def _compiles(schema: dict[str, Any]) -> bool:
    source = json.dumps({"grammars": [{"json_schema": schema}]}, default=str)
    return (_is_valid if len(source) < 1024 else _is_valid.__wrapped__)(source)


@functools.lru_cache(1024)
def _is_valid(source: str) -> bool:
    return not LLMatcher.validate_grammar(source)


def _least_repeats(pattern: str) -> int:
    """The largest product of counts that are nested in one another, as in (a{9}){9}."""
    # `largest` has an entry for each open group. `last` counts the part that ends at `end`.
    largest, last, end = [1], 1, 0
    for match in REGEX_PART.finditer(pattern):
        if match[1] == "(":
            largest.append(1)
        if match[2]:
            last = min((last if match.start() == end else 1) * int(match[2]), MAX_REPEATS + 1)
        else:
            last = largest.pop() if match[1] == ")" and len(largest) > 1 else 1
        largest[-1], end = max(largest[-1], last), match.end()
    return max(largest)
