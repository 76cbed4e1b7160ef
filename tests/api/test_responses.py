"""/v1/responses, through the official client."""

import itertools
import json

import openai
import pytest

from tests.api.conftest import CITIES, HISTORY, TWO_CALLS, WEATHER
from tests.api.test_chat import ASKED, NO_THINKING, Pet

TOOLS = [{"type": "function", **WEATHER}]
SEEDED = {"model": "tiny", "extra_body": {"seed": 0}}


def respond(server, stream, **options):
    if not stream:
        return server.client.responses.create(**SEEDED | options)
    return list(server.client.responses.create(stream=True, **SEEDED | options))[-1].response


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def test_text_and_logprobs_equal_the_chats(server, stream):
    messages = [{"role": "system", "content": "S"}, *ASKED]
    chat = server.client.chat.completions.create(
        messages=messages, max_tokens=20, logprobs=True, top_logprobs=2, **SEEDED
    )
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Q"}]}]
    for given in ("Q", parts):
        options = {"max_output_tokens": 20, "top_logprobs": 2, "store": False}
        response = respond(server, stream, instructions="S", input=given, **options)
        assert response.output_text == chat.choices[0].message.content
        assert [entry.to_dict() for entry in response.output[0].content[0].logprobs] == [
            entry.to_dict() for entry in chat.choices[0].logprobs.content
        ]
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.usage.total_tokens == chat.usage.total_tokens
    assert response.usage.input_tokens_details.cached_tokens == 16


def test_its_output_can_be_sent_back_with_the_results(server, script, prompts, stream):
    script(TWO_CALLS)
    response = respond(server, stream, input="Q", tools=TOOLS)
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Two é.", "Wait.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert response.status == "completed"
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
        for call, result in zip(
            calls, ("cold", [{"type": "input_text", "text": "warm"}]), strict=True
        )
    ]
    history = [*ASKED, *response.output, *results]
    respond(server, stream, input=history, tools=TOOLS, max_output_tokens=1)
    assert prompts[-1].endswith(HISTORY)


def test_each_item_is_announced_grows_and_ends_under_one_id(server, script):
    script(TWO_CALLS)
    events = list(server.client.responses.create(model="tiny", input="Q", tools=TOOLS, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [
        kind.removeprefix("response.") for kind, _ in itertools.groupby(e.type for e in events)
    ]

    def item(name, part=True):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    calls = item("function_call_arguments", part=False) * 2
    items = item("reasoning_text") + item("output_text") + calls
    assert kinds == ["created", "in_progress", *items, "completed"]
    output = events[-1].response.output
    assert [e.item for e in events if e.type == "response.output_item.done"] == output
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert all(event.item_id == output[event.output_index].id for event in deltas)
    joined = ["".join(e.delta for e in deltas if e.output_index == index) for index in range(4)]
    assert joined == ["Two é.", "Wait.", output[2].arguments, output[3].arguments]


def test_the_clients_parse_gets_its_type_streamed_or_not(server):
    pet = server.client.responses.parse(input="Q", text_format=Pet, **SEEDED).output_parsed
    with server.client.responses.stream(input="Q", text_format=Pet, **SEEDED) as events:
        assert events.get_final_response().output_parsed == pet
    assert isinstance(pet, Pet)


def test_a_named_tool_is_called(server, script, stream):
    options = {"tools": TOOLS, "reasoning": {"effort": NO_THINKING["reasoning_effort"]}}
    named = {"type": "function", "name": "weather"}
    (call,) = respond(server, stream, input="Q", tool_choice=named, **options).output
    assert json.loads(call.arguments).keys() == {"city"}


def test_a_custom_tool_gets_and_gives_plain_text(server, script, prompts, stream):
    called = '<tool_call>\n{"name": "run", "arguments": {"input": "ls \\"a\\"\\n"}}\n</tool_call>'
    script(called)
    tools = [{"type": "custom", "name": "run"}]
    (call,) = respond(server, stream, input="Q", tools=tools).output
    assert (call.type, call.input) == ("custom_tool_call", 'ls "a"\n')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "none"}
    respond(server, stream, input=[*ASKED, call, result], tools=tools, max_output_tokens=1)
    assert prompts[-1].endswith(f"{called}</s>[tool]none</s>[assistant]")


def test_an_agents_namespaces_are_kept_and_its_hosted_tools_left_out(
    server, script, prompts, stream
):
    called = '<tool_call>\n{"name": "sky.weather", "arguments": {}}\n</tool_call>'
    script(called)
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS},
    ]
    (call,) = respond(server, stream, input=ASKED * 2, tools=tools).output
    assert (call.namespace, call.name) == ("sky", "weather")
    respond(server, stream, input=[*ASKED * 2, call], tools=tools, max_output_tokens=1)
    assert f"[user]Q\nQ</s>[assistant]{called}" in prompts[1]
    assert "search" not in prompts[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "no URL or data"),
    ],
)
def test_what_needs_storage_or_more_than_text_is_refused(server, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        respond(server, True, **{"input": "Q"} | options)
