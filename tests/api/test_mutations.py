"""Valid bodies with one value spoilt. These get further into the server than random ones do."""

import copy
import json

import pytest

from tests.api.conftest import send

SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
SCHEMA |= {"$defs": {"a": {"anyOf": [{"enum": [1]}, {"type": "array", "items": {}}]}}}
FUNCTION = {"name": "f", "parameters": SCHEMA, "strict": True}
TEXT = [{"type": "text", "text": "a"}]
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {
                "role": "assistant",
                "reasoning": "a",
                "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "/v1/completions": {
        "prompt": [[5], "a"],
        "structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ", "regex": None},
        **{"logprobs": 1, "echo": True, "n": 2, "use_beam_search": True, "stop": ["a"]},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "reasoning", "summary": TEXT},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": TEXT},
        ],
        "tools": [{"type": "custom", "name": "f", "format": {"definition": 'start: "a"'}}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": TEXT}]},
            {"role": "assistant", "content": "a"},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
    },
}
VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    1e308,
    "",
    '\x00é"',
    '"\\ud800"',
    [],
    [None],
    [[]],
    {},
    {"": {}},
]


def spoilt(value, new):
    """Every copy of a JSON value that has `new` in one place."""
    yield new
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for inner in spoilt(value[key], new):
                changed = copy.copy(value)
                changed[key] = inner
                yield changed


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "values", [VALUES[::4], pytest.param(VALUES, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_no_spoilt_body_is_a_server_error(server, script, path, values):
    valid, statuses = BODIES[path] | {"max_tokens": 2}, set()
    assert send(server, path, valid)[0].status == 200
    for body in (body for new in values for body in spoilt(valid, new)):
        response, data = send(server, path, json.dumps(body))
        assert response.status < 500, (body, data)
        statuses.add(response.status)
    assert statuses == {200, 400}
