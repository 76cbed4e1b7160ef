"""Reads a value that may be written as in JSON or as in Python, as templates write both."""

import ast
import json
from typing import Any

from jaxllm.text.tools import json_call

JSON_WORDS = {"true": True, "false": False, "null": None}


def evaluate(source: str) -> Any:
    """Evaluates a literal of JSON, Python or a mix of the two. Anything else stays as text."""
    if (value := json_call.loads(source)) is not None:
        return value
    try:
        value = ast.literal_eval(_JsonWords().visit(ast.parse(source.strip(), mode="eval")))
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return source
    return value


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(JSON_WORDS[node.id]) if node.id in JSON_WORDS else node
