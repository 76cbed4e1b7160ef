"""A field that would change a reply is honoured, in any server's spelling, or refused by name."""

import json

import pytest

from tests.api.conftest import send
from tests.api.test_chat import ASKED

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": ASKED},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": ASKED},
    MESSAGES: {"messages": ASKED},
    "/generate": {"prompt": "Hello"},
}
PIN = {"type": "object", "properties": {"pin": {"const": 7}}, "required": ["pin"]}


def ask(server, path, **fields):
    """The status, and the reply's text or the error's."""
    response, data = send(server, path, BODIES[path] | {"temperature": 0} | fields)
    reply = json.loads(data)
    if response.status != 200:
        return response.status, reply["error"]["message"]
    return 200, {
        CHAT: lambda: reply["choices"][0]["message"]["content"],
        COMPLETIONS: lambda: reply["choices"][0]["text"],
        RESPONSES: lambda: reply["output"][-1]["content"][0]["text"],
        MESSAGES: lambda: reply["content"][-1]["text"],
        "/generate": lambda: reply["answer"],
    }[path]()


@pytest.mark.parametrize("path", BODIES)
def test_another_servers_spelling_does_what_ours_does(server, path):
    plain = ask(server, path, max_tokens=12)
    stop = [plain[1][5:7]]
    for theirs, ours in (
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"stop_sequences": stop}, {"stop": stop}),
        ({"grammar": 'root ::= "abc"'}, {"structured_outputs": {"choice": ["abc"]}}),
        ({"guided_choice": ["abc"]}, {"structured_outputs": {"regex": "abc"}}),
        ({"json_schema": PIN}, {"structured_outputs": {"json": PIN}}),
    ):
        expected = ask(server, path, max_tokens=12, **ours)
        assert expected[0] == 200
        assert ask(server, path, max_tokens=12, **theirs) == expected != plain, theirs
    for name in ("n_predict", "max_new_tokens", "max_completion_tokens", "max_output_tokens"):
        assert ask(server, path, **{name: 12}) == plain, name
    assert ask(server, path, max_tokens=12, temperature=9, do_sample=False) == plain


@pytest.mark.parametrize(
    ("path", "fields", "way_out"),
    [
        (CHAT, {"logprob_token_ids": [5]}, "use top_logprobs"),
        (CHAT, {"mirostat": 2}, "leave it out"),
        (CHAT, {"system": "Be brief."}, "use messages"),
        (CHAT, {"text": {"format": {"type": "json_object"}}}, "use response_format"),
        (CHAT, {"echo": True}, "leave it out"),
        (CHAT, {"n_predict": 2, "max_tokens": 3}, "give only max_tokens"),
        (COMPLETIONS, {"enable_thinking": True}, "leave it out"),
        (COMPLETIONS, {"typical_p": 0.5}, "leave it out"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "use text.format"),
        (RESPONSES, {"n": 2}, "leave it out"),
        (RESPONSES, {"system": "Be brief."}, "use instructions"),
        (MESSAGES, {"response_format": {"type": "json_object"}}, "use output_config.format"),
        (MESSAGES, {"prompt_logprobs": 0}, "leave it out"),
        (MESSAGES, {"parallel_tool_calls": False}, "use tool_choice"),
        ("/generate", {"parameters": {"max_new_tokens": 2}}, "leave it out"),
    ],
)
def test_what_is_not_done_is_refused_by_name(server, path, fields, way_out):
    status, message = ask(server, path, **fields)
    assert status == 400
    assert message.startswith(next(iter(fields)))
    assert message.endswith(way_out)


@pytest.mark.parametrize("path", BODIES)
def test_values_that_change_nothing_and_unknown_fields_are_ignored(server, path):
    neutral = {"mirostat": 0, "typical_p": 1.0, "n": 1, "grammar": "", "tools": [], "echo": False}
    neutral |= {"n_predict": -1, "add_generation_prompt": True}
    harmless = {"user": "u", "metadata": {"a": "b"}, "stream_options": {}, "new_field": 5}
    assert ask(server, path, max_tokens=4, **neutral, **harmless) == ask(server, path, max_tokens=4)


@pytest.mark.parametrize("key", ["schema", "value"])
def test_a_schema_beside_json_object_is_enforced(server, key):
    _, text = ask(server, CHAT, response_format={"type": "json_object", key: PIN})
    assert json.loads(text) == {"pin": 7}


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_thinking_and_documents_reach_the_template_on_every_route(server, script, prompts, path):
    for wanted in (True, False):
        assert ask(server, path, max_tokens=1, enable_thinking=wanted)[0] == 200
        assert prompts[-1].endswith("<think></think>") != wanted
    ask(server, path, max_tokens=1, documents=[{"text": "A fact."}])
    assert "A fact." in prompts[-1]


def test_a_chat_takes_every_way_to_turn_reasoning_on_or_off(server, script, prompts):
    for wanted in (True, False):
        kind = "enabled" if wanted else "disabled"
        for fields in (
            {"thinking": wanted},
            {"thinking": {"type": kind}},
            {"reasoning": wanted},
            {"reasoning": {"enabled": wanted}},
        ):
            assert ask(server, CHAT, max_tokens=1, **fields)[0] == 200
            assert prompts[-1].endswith("<think></think>") != wanted
