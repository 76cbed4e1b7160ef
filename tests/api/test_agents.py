"""What keeps a coding agent's session going: any history, live streams, and overflow errors."""

import json
import re
import typing

import anthropic
import openai
import pytest
from anthropic.types import ContentBlockParam
from anthropic.types.beta import BetaContentBlockParam, beta_tool_result_block_param
from openai.types.chat import ChatCompletionContentPartParam, ChatCompletionMessageParam
from openai.types.responses import ResponseInputContentParam, ResponseInputItemParam

from jaxllm.api import stream
from tests.api import histories
from tests.api.conftest import CITY, in_thread, send
from tests.api.test_faults import Gate

GO_ON = {"role": "user", "content": "Go on"}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
FUNCTION = {"type": "function", "name": "f", "parameters": CITY}
SEARCH = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}}


def answer(server, path, status=200, **body):
    response, data = send(server, path, {"max_tokens": 1} | body)
    assert response.status == status, (body, data)
    return json.loads(data)


def test_every_item_of_openais_library_is_taken(server, script):
    items = histories.examples(ResponseInputItemParam)
    assert len(items) > 30
    parts = histories.examples(ResponseInputContentParam)
    items += [{"role": role, "content": parts} for role in ("user", "developer", "assistant")]
    items.append({"type": "function_call_output", "call_id": "1", "output": parts})
    for item in items:
        answer(server, "/v1/responses", input=[item, GO_ON])
    messages = histories.examples(ChatCompletionMessageParam)
    parts = histories.examples(ChatCompletionContentPartParam)
    for message in [*messages, *({"role": own["role"], "content": parts} for own in messages)]:
        answer(server, "/v1/chat/completions", messages=[message, GO_ON])


def test_every_block_of_anthropics_library_is_taken(server, script):
    blocks = histories.examples(typing.Union[ContentBlockParam, BetaContentBlockParam])  # noqa: UP007
    assert len(blocks) > 30
    for part in histories.examples(beta_tool_result_block_param.Content):
        blocks.append({"type": "tool_result", "tool_use_id": "1", "content": [part]})
    for block in blocks:
        for role in ("user", "assistant", "system"):
            turns = [GO_ON, {"role": role, "content": [block]}, GO_ON]
            answer(server, "/v1/messages", messages=turns)


def test_the_model_sees_a_placeholder_and_no_output_is_parted_from_its_call(
    server, script, prompts
):
    secret = {"type": "compaction", "encrypted_content": "Zm9v" * 100}
    output = {"type": "function_call_output", "call_id": "1", "output": "cold"}
    answer(server, "/v1/responses", input=[SEARCH, CALL, secret, output, GO_ON])
    assert prompts[0].startswith(
        '[assistant][web_search_call {"action": {"type": "search", "query": "tides"}}]<tool_call>'
    )
    assert prompts[0].endswith("[tool]cold</s>[user][compaction]\nGo on</s>[assistant]")

    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "All of it"}}
    reference = {"type": "tool_reference", "tool_name": "f"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [reference, PICTURE]}
    answer(server, "/v1/messages", messages=[{"role": "user", "content": [result, document]}])
    assert prompts[1] == (
        '[tool][tool_reference {"tool_name": "f"}]\n[an image that cannot be shown]</s>'
        "[user][document: T]\nAll of it</s>[assistant]<think></think>"
    )


def test_tools_that_a_history_adds_are_offered_and_hosted_ones_are_not(server, script, prompts):
    found = {"type": "tool_search_output", "tools": [FUNCTION]}
    answer(server, "/v1/responses", input=[found, found, GO_ON], tools=[{"type": "tool_search"}])
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"name": "f", "input_schema": CITY},
    ]
    answer(server, "/v1/messages", messages=[GO_ON], tools=tools)
    for prompt in prompts:
        offered, _ = json.JSONDecoder().raw_decode(prompt.partition("[tools]")[2])
        assert [tool["function"]["name"] for tool in offered] == ["f"]


@pytest.mark.parametrize("part", [PICTURE, {"type": "document", "source": {"type": "base64"}}])
def test_only_a_new_question_with_no_tools_is_refused_for_what_the_model_cannot_read(
    server, script, part
):
    turns = [{"role": "user", "content": [part]}]
    for path, key in [
        ("messages", "messages"),
        ("chat/completions", "messages"),
        ("responses", "input"),
    ]:
        answer(server, f"/v1/{path}", 400, **{key: turns})
        answer(server, f"/v1/{path}", **{key: [*turns, GO_ON]})
    answer(server, "/v1/messages", messages=turns, tools=[{"name": "f", "input_schema": CITY}])


def test_an_overflow_has_the_form_that_each_agent_compacts_on(server):
    long = [{"role": "user", "content": "a" * 600}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        server.anthropic.messages.create(model="tiny", messages=long, max_tokens=1, stream=True)
    count, most = re.search(
        r"prompt is too long: (\d+) tokens > (\d+) maximum", str(raised.value)
    ).groups()
    assert int(count) > int(most) == 511

    response, data = send(server, "/v1/responses", {"input": long, "stream": True})
    last = json.loads(data.rpartition(b"data: ")[2])
    assert (response.status, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    for streams in (False, True):
        with pytest.raises(openai.APIError) as raised:
            list(server.lenient.responses.create(model="tiny", input=long, stream=streams))
        assert raised.value.code == "context_length_exceeded"


def test_streams_open_and_stay_alive_before_the_first_token(llm, monkeypatch):
    monkeypatch.setattr(stream, "QUIET_SECONDS", 0.01)
    options = {"model": "tiny", "stream": True, "extra_body": {"max_tokens": 1}}
    with in_thread(llm) as server:
        gate = Gate(monkeypatch, server.engine.runner)
        chat = server.client.chat.completions.create(messages=[GO_ON], **options)
        deltas = [next(chat).choices[0].delta for _ in range(3)]
        assert [(own.role, own.content) for own in deltas] == [("assistant", ""), *[(None, "")] * 2]
        response = server.client.responses.create(input="a", **options)
        events = [next(response) for _ in range(4)]
        assert [own.type for own in events] == ["response.created", *["response.in_progress"] * 3]
        with server.anthropic.messages.with_streaming_response.create(
            messages=[GO_ON], max_tokens=1, **options
        ) as raw:
            names = (line for line in raw.iter_lines() if line.startswith("event: "))
            assert [next(names), next(names)] == ["event: message_start", "event: ping"]
            gate.allow(100)
            assert list(names)[-1] == "event: message_stop"
        events += response
        assert [own.sequence_number for own in events] == list(range(len(events)))
        assert list(chat)[-1].choices[0].finish_reason == "length"
