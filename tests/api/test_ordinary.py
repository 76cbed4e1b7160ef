"""Requests that real clients send, and what their replies must say."""

import json

import pytest

from tests.api.conftest import CITY, send
from tests.api.test_chat import ASKED
from tests.api.test_spellings import BODIES, CHAT, COMPLETIONS, MESSAGES, PIN, RESPONSES, ask

CALL = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'


def post(server, path, **fields):
    response, data = send(server, path, BODIES[path] | fields)
    assert response.status == 200, data
    return json.loads(data)


def test_half_a_surrogate_pair_becomes_the_replacement_character(server, prompts):
    text = "a\ud83d \ude00 \U0001f600 \\ud83d\ude00"
    for path in (CHAT, MESSAGES):
        post(server, path, messages=[{"role": "user", "content": text}], max_tokens=1)
        assert "a\ufffd \ufffd \U0001f600 \\ud83d\ufffd" in prompts[-1]


def test_minus_one_is_no_limit(server):
    usage = post(server, COMPLETIONS, prompt=[5] * 490, max_tokens=-1, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == 512


def test_a_message_of_no_tokens_fills_the_cache(server):
    fields = {"system": "Long enough to fill a few blocks of the cache."}
    empty = post(server, MESSAGES, max_tokens=0, **fields)
    assert (empty["stop_reason"], empty["usage"]["output_tokens"]) == ("max_tokens", 0)
    assert not any(block["text"] for block in empty["content"])
    assert post(server, MESSAGES, max_tokens=1, **fields)["usage"]["cache_read_input_tokens"] >= 48


def test_a_message_says_whether_the_context_or_its_limit_ended_it(server):
    fields = {"system": "a" * 450, "ignore_eos": True}
    assert post(server, MESSAGES, max_tokens=2, **fields)["stop_reason"] == "max_tokens"
    ended = post(server, MESSAGES, max_tokens=400, **fields)["stop_reason"]
    assert ended == "model_context_window_exceeded"


def test_a_failed_result_is_not_read_as_a_success(server, script, prompts):
    result = {"type": "tool_result", "tool_use_id": "1", "content": "x", "status": "failed"}
    post(server, MESSAGES, messages=[{"role": "user", "content": [result]}], max_tokens=1)
    output = {"type": "function_call_output", "output": "x", "status": "failed"}
    post(server, RESPONSES, input=[output], max_tokens=1)
    assert [prompt.count("Error: x") for prompt in prompts] == [1, 1]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_stop_strings_wait_for_the_end_of_the_reasoning(server, script, path):
    script("<think>A, B.\n</think>\n\nOne, two.")
    assert ask(server, path, stop=[",", "\n"], enable_thinking=True) == (200, "One")


def test_reasoning_ends_with_its_budget(server, script):
    opened = [*ASKED, {"role": "assistant", "content": "<think>"}]
    thinking = {"type": "enabled", "budget_tokens": 5}
    letter = server.engine.requests.tokenizer.token_id("z")
    fields = {"messages": opened, "thinking": thinking, "logit_bias": {letter: 100}}
    thought, text = post(server, MESSAGES, max_tokens=16, **fields)["content"]
    assert (thought["thinking"], text["text"]) == ("zzzzz", "zzz")


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_structured_output_goes_on_from_the_final_message(server, path):
    chat = [*ASKED, {"role": "assistant", "content": '{"pin":'}]
    more = {"continue_final_message": True} if path == CHAT else {}
    _, text = ask(server, path, messages=chat, json_schema=PIN, **more)
    assert json.loads('{"pin":' + text) == {"pin": 7}


@pytest.mark.parametrize(("strict", "held"), [({}, True), ({"strict": False}, False)])
def test_a_responses_tool_is_strict_where_its_schema_allows(server, script, strict, held):
    odd = PIN["properties"] | {"b": {"type": "array", "uniqueItems": True, "maxItems": 1}}
    tools = [
        {"type": "function", "name": "f", "parameters": PIN | {"properties": odd}, **strict},
        {"type": "function", "name": "g", "parameters": {"$ref": "#/nowhere"}, **strict},
    ]
    # The model is kept from writing prose, and pushed to call f with as little as it may.
    token = server.engine.requests.tokenizer.token_id
    pushed = {"regex": "~", "logit_bias": {token("<"): 50, token("f"): 50, token("}"): 50}}
    reply = post(server, RESPONSES, tools=tools, temperature=0, enable_thinking=False, **pushed)
    assert ("pin" in reply["output"][0]["arguments"]) == held


def test_a_choice_of_tools_reaches_into_namespaces_and_past_hosted_tools(server, script):
    inner = [{"type": "function", "name": "pay", "parameters": PIN}]
    other = {"type": "function", "name": "weather", "parameters": CITY}
    bank, hosted = {"type": "namespace", "name": "bank", "tools": inner}, {"type": "web_search"}
    allowed = {"type": "allowed_tools", "mode": "required"}
    for choice in (
        {"type": "function", "name": "pay"},
        {"type": "function", "name": "pay", "namespace": "bank"},
        allowed | {"tools": [hosted, {"type": "function", "name": "pay"}]},
        allowed | {"tools": [{"type": "namespace", "name": "bank"}]},
    ):
        tools = {"tools": [other, bank, hosted], "parallel_tool_calls": False, "temperature": 0}
        (call,) = post(server, RESPONSES, tool_choice=choice, enable_thinking=False, **tools)[
            "output"
        ]
        assert (call.get("namespace"), call.get("name")) == ("bank", "pay"), (choice, call)


def test_a_chat_may_have_a_custom_tool(server, script, prompts):
    rules = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'ls "[ab]"'}}
    tool = {"type": "custom", "custom": {"name": "sh", "format": rules}}
    fields = {"tools": [tool], "tool_choice": tool, "temperature": 0, "reasoning_effort": "none"}
    reply = server.client.chat.completions.create(model="tiny", messages=ASKED, **fields).choices[0]
    (call,) = reply.message.tool_calls
    assert (call.type, call.custom.name, reply.finish_reason) == ("custom", "sh", "tool_calls")
    assert call.custom.input in ('ls "a"', 'ls "b"')

    data = send(server, CHAT, BODIES[CHAT] | fields | {"stream": True})[1].decode()
    chunks = [json.loads(event[6:])["choices"][0] for event in data.split("\n\n")[:-2]]
    pieces = [own["custom"] for chunk in chunks for own in chunk["delta"].get("tool_calls", ())]
    assert "".join(piece["input"] for piece in pieces) == call.custom.input

    post(server, CHAT, messages=[*ASKED, reply.message.model_dump()], max_tokens=1)
    assert CALL.format("sh", json.dumps({"input": call.custom.input})) in prompts[-1]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": 128, "logprobs": True, "top_logprobs": 20}),
        (CHAT, {"best_of": 128, "logprobs": True, "top_logprobs": 20, "stream": True}),
        (COMPLETIONS, {"prompt": [[5] * 400] * 128, "prompt_logprobs": 20, "stream": True}),
        (COMPLETIONS, {"prompt": ["a"] * 32, "n": 128, "logprobs": 0, "max_tokens": 400}),
    ],
)
def test_a_reply_that_could_hold_too_many_logprobs_is_refused(server, path, fields):
    status, message = ask(server, path, **fields)
    assert status == 400
    assert "logprobs, and the limit is 1,000,000" in message
