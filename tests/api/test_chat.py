"""Tools, reasoning and structured output in chats, through the official client."""

import json

import jsonschema
import openai
import pydantic
import pytest

from tests.api.conftest import CITIES, CITY, HISTORY, TWO_CALLS, WEATHER, send

ASKED = [{"role": "user", "content": "Q"}]
TOOLS = [
    {"type": "function", "function": WEATHER},
    {"type": "function", "function": {"name": "now"}},
]
NO_THINKING = {"reasoning_effort": "none"}


def ask(server, stream, messages=ASKED, **options):
    """A stream is put together by the client's own helper."""
    chats = server.client.chat.completions
    if not stream:
        return chats.create(model="tiny", messages=messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"stream_options": {"include_usage": True}}
    for chunk in chats.create(model="tiny", messages=messages, stream=True, **usage, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def test_reasoning_text_and_parallel_calls_and_then_their_results(server, script, prompts, stream):
    script(TWO_CALLS)
    reply = ask(server, stream, tools=TOOLS[:1], n=2)
    for choice in reply.choices:
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("Two é.", "Two é.")
        assert (message.content, choice.finish_reason) == ("Wait.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4
    assert 2 * 8 <= reply.usage.completion_tokens_details.reasoning_tokens <= 2 * 24

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": result}
        for call, result in zip(message.tool_calls, ("cold", "warm"), strict=True)
    ]
    ask(server, stream, [*ASKED, message.to_dict(), *results], tools=TOOLS[:1], max_tokens=1)
    assert prompts[-1].endswith(HISTORY)


def test_a_streamed_call_starts_with_its_id_and_name_and_its_arguments_trickle(server, script):
    script(TWO_CALLS.partition("Wait.\n")[2])
    create = server.client.chat.completions.create
    chunks = create(model="tiny", messages=ASKED, tools=TOOLS[:1], stream=True)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant"
    for index in (0, 1):
        first, *rest = [c for delta in deltas for c in delta.tool_calls or () if c.index == index]
        assert (bool(first.id), first.type, first.function.name) == (True, "function", "weather")
        assert len(rest) > 5
        assert not any(call.id or call.function.name for call in rest)


def test_without_parallel_calls_only_the_first_is_kept(server, script, stream):
    script(f"{TWO_CALLS}\nDone.")
    message = ask(server, stream, tools=TOOLS[:1], parallel_tool_calls=False).choices[0].message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES[:1]
    assert message.content == "Wait.\n\nDone."


def test_a_call_that_is_cut_short_ends_with_length(server, script, stream):
    script(TWO_CALLS.partition("Wait.\n")[2])
    (choice,) = ask(server, stream, tools=TOOLS[:1], max_tokens=48).choices
    assert choice.finish_reason == "length"
    assert '{"city": "Oslo"'.startswith(choice.message.tool_calls[0].function.arguments)


def test_with_no_choice_of_tools_a_call_is_text_and_reasoning_can_be_hidden(server, script, stream):
    script(TWO_CALLS)
    hidden = {"include_reasoning": False}
    (choice,) = ask(server, stream, tools=TOOLS, tool_choice="none", extra_body=hidden).choices
    assert choice.message.content == TWO_CALLS.partition("</think>\n\n")[2]
    assert not choice.message.tool_calls
    assert not hasattr(choice.message, "reasoning")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "now"}),
        (TOOLS[0], {"weather"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
            {"now"},
        ),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_random_model_makes_the_valid_call_that_is_asked_for(
    server, script, stream, choice, names
):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    reply, called = (
        ask(server, stream, n=16, seed=0, temperature=9, **options, **NO_THINKING),
        set(),
    )
    for each in reply.choices:
        (call,) = each.message.tool_calls
        assert (each.finish_reason, each.message.content or None) == ("tool_calls", None)
        schema = CITY if call.function.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.function.arguments), schema)
        called.add(call.function.name)
    assert called == names


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    legs: int = pydantic.Field(ge=0, le=8)


def test_the_clients_parse_gets_its_type_streamed_or_not(server):
    options = {"model": "tiny", "messages": ASKED, "response_format": Pet, "seed": 0}
    pet = server.client.chat.completions.parse(**options).choices[0].message.parsed
    with server.client.chat.completions.stream(**options) as events:
        assert events.get_final_completion().choices[0].message.parsed == pet
    assert isinstance(pet, Pet)


def test_a_model_may_think_before_its_structured_answer(server, script, stream):
    bias = {str(token): 100 for token in server.engine.requests.tokenizer.encode("<")[1:]}
    options = {"logit_bias": bias, "max_tokens": 20, "extra_body": {"guided_regex": "[0-9]"}}
    assert ask(server, stream, **options).choices[0].message.reasoning.startswith("<<<")
    assert ask(server, stream, **options, **NO_THINKING).choices[0].message.content.isdigit()


@pytest.mark.parametrize(
    "wanted",
    [
        {"structured_outputs": {"choice": ["{}"]}},
        {"structured_outputs": {"regex": r"\{\}", "json": None, "json_object": False}},
        {"structured_outputs": {"grammar": 'root ::= "{}"'}},
        {"guided_choice": ["{}"]},
        {"response_format": {"type": "json_object"}, "logit_bias": {"94": 100}},
        {
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": {}}}},
            "structured_outputs": {"disable_any_whitespace": True},
        },
    ],
    ids=lambda wanted: str(wanted)[:36],
)
def test_each_way_to_ask_for_structure_works_in_completions_too(server, wanted):
    reply = server.client.completions.create(model="tiny", prompt=["a", "b"], extra_body=wanted)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("{}", "stop")] * 2


@pytest.mark.parametrize(
    ("body", "prompt"),
    [
        ({"messages": "Raw text"}, "<s>Raw text"),
        ({"messages": "<s>Raw text"}, "<s>Raw text"),
        ({"add_generation_prompt": False}, "[user]Q</s>"),
        ({"continue_final_message": True}, "[user]Q"),
        (
            {"chat_template_kwargs": {"enable_thinking": False}},
            "[user]Q</s>[assistant]<think></think>",
        ),
        ({"tools": [], "tool_choice": "auto"}, "[user]Q</s>[assistant]"),
    ],
)
def test_the_fields_that_shape_a_prompt_do_so_in_tokenize_too(
    server, script, prompts, body, prompt
):
    body = {"messages": ASKED, "max_tokens": 2, "return_token_ids": True, "ignore_eos": True} | body
    reply = json.loads(send(server, "/v1/chat/completions", body)[1])
    assert prompts == [prompt]
    assert json.loads(send(server, "/tokenize", body)[1])["tokens"] == reply["prompt_token_ids"]
    assert len(reply["choices"][0]["token_ids"]) == 2


def schema_format(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"tool_choice": "required"}, "there is no tool"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "'now', which is not among"),
        ({"tools": TOOLS * 2}, "two tools are named"),
        ({"tools": TOOLS * 513}, "more than 1,024 tools"),
        ({"tools": [{"type": "web_search"}]}, "type 'web_search'"),
        ({"tools": [{"function": {"name": "a b"}}]}, "named 'a b'"),
        ({"tools": [{"function": {"name": "a", "parameters": []}}]}, "type object"),
        ({"messages": [{"role": "assistant", "tool_calls": [5]}]}, "messages[0].tool_calls"),
        ({"messages": ASKED * 32_769}, "the limit is 32,768"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "exactly one"),
        ({"structured_outputs": {"regexp": "a"}}, "no field 'regexp'"),
        ({"structured_outputs": {"choice": "a"}}, "choice"),
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({"metadata": json.loads("[" * 128 + "]" * 128)}, "more than 128 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_before_its_stream_starts(server, body, message):
    response, data = send(
        server, "/v1/chat/completions", {"messages": ASKED, "stream": True} | body
    )
    assert response.status == 400
    assert message in json.loads(data)["error"]["message"]


def test_a_schema_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(server):
    wanted = schema_format({"type": "array", "uniqueItems": True}, strict=False)
    assert ask(server, False, max_tokens=1, **wanted).choices[0].message.content == "["
