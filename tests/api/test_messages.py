"""/v1/messages, through Anthropic's client."""

import anthropic
import openai
import pytest

from tests.api.conftest import CITIES, CITY, HISTORY, TWO_CALLS
from tests.api.test_chat import ASKED, Pet

TOOLS = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
SEEDED = {"model": "tiny", "messages": ASKED, "max_tokens": 300, "extra_body": {"seed": 0}}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(server, request):
    def run(**options):
        if not request.param:
            return server.anthropic.messages.create(**SEEDED | options)
        with server.anthropic.messages.stream(**SEEDED | options) as events:
            return events.get_final_message()

    return run


def test_text_and_counts_equal_the_chats(server, ask):
    messages = [{"role": "system", "content": "S"}, *ASKED]
    chat = server.client.chat.completions.create(
        **SEEDED | {"messages": messages, "max_tokens": 20}
    )
    message = ask(system=[{"type": "text", "text": "S"}], max_tokens=20)
    assert [block.text for block in message.content] == [chat.choices[0].message.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 20)
    count = server.anthropic.messages.count_tokens(model="tiny", system="S", messages=ASKED)
    assert count.input_tokens == chat.usage.prompt_tokens == message.usage.input_tokens + 16
    assert message.usage.cache_read_input_tokens == 16


def test_thinking_text_and_calls_can_be_sent_back_with_the_results(script, prompts, ask):
    script(TWO_CALLS)
    message = ask(tools=TOOLS, **THINKS)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Two é.", "Wait.", "tool_use")
    assert [call.input for call in calls] == CITIES
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": result}
        for call, result in zip(calls, ("cold", [{"type": "text", "text": "warm"}]), strict=True)
    ]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    ask(messages=ASKED + turns, tools=TOOLS, max_tokens=1, **THINKS)
    assert prompts[-1].endswith(HISTORY)


@pytest.mark.parametrize(
    "choice",
    [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}],
)
def test_a_call_can_be_required(script, ask, choice):
    (call,) = ask(tools=TOOLS, tool_choice=choice).content
    assert (call.name, call.input.keys()) == ("weather", {"city"})


def test_a_stop_sequence_is_named_and_an_empty_reply_has_a_block(script, ask):
    script("one two")
    message = ask(stop_sequences=["one"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "one")
    assert message.content[0].text == ""
    assert ask().stop_reason == "end_turn"


def test_the_clients_parse_gets_its_type(server):
    schema = {"type": "json_schema", "schema": Pet.model_json_schema()}
    message = server.anthropic.messages.create(output_config={"format": schema}, **SEEDED)
    Pet.model_validate_json(message.content[0].text)


def test_an_agents_history_keeps_its_prefix_and_a_last_turn_is_continued(script, prompts, ask):
    turns = [
        *ASKED * 2,
        {"role": "system", "content": "Later"},
        {"role": "assistant", "content": "So"},
    ]
    for number in range(2):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        ask(system=[billing, {"type": "text", "text": "S"}], messages=turns, max_tokens=1)
    assert prompts == ["[system]S</s>[user]Q\nQ</s>[system]Later</s>[assistant]So"] * 2


def test_errors_have_anthropics_shape(server, ask):
    long = [{"role": "user", "content": "a" * 3000}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        ask(messages=long)
    assert (caught.value.body["type"], caught.value.type) == ("error", "invalid_request_error")
    assert server.anthropic.messages.count_tokens(model="tiny", messages=long).input_tokens > 3000
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        ask(model="other")
    with pytest.raises(anthropic.BadRequestError, match="no URL or data"):
        ask(messages=[{"role": "user", "content": [{"type": "image", "source": {}}]}])
    with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
        ask(tools=[{"type": "web_search_20250305", "name": "web_search"}])


def test_both_clients_can_list_and_look_up_the_model(server):
    for client, missing in ((server.anthropic, anthropic), (server.client, openai)):
        assert [model.id for model in client.models.list()] == ["tiny"]
        assert client.models.retrieve("tiny").id == "tiny"
        with pytest.raises(missing.NotFoundError):
            client.models.retrieve("owner/other")
