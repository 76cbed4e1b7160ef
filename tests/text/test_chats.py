"""What reaches the prompt of a conversation with tools, under each kind of template."""

import json
from dataclasses import replace

import pytest

from jaxllm.errors import RequestError
from jaxllm.text.chat.template import Chat
from jaxllm.text.reply import ReplyParser
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import FORMATS
from jaxllm.text.tools.tool import ToolUse
from tests import tiny
from tests.text import templates
from tests.text.test_reply import (
    DEEPSEEK,
    GEMMA,
    GLM,
    GRANITE,
    HARMONY,
    HERMES,
    KIMI,
    LFM,
    LLAMA,
    MISTRAL,
    PYTHON,
    QWEN,
    parse,
)

NEW_MISTRAL = FORMATS["mistral"][0]
WEATHER = {"name": "weather", "description": "<°C> it's 天气", "parameters": {"z": 1, "a": 2}}
TOOLS = ToolUse.parse([{"type": "function", "function": WEATHER}])


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments):
    calls = [
        {"id": f"call_{index}", "function": {"name": "weather", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return turn("assistant", None, refusal=None, tool_calls=calls)


ASKED = [turn("user", "Q")]
HISTORY = [
    *ASKED,
    calling('{"city": "Oslo"}', '{"city": "Rome"}'),
    turn("tool", "cold", tool_call_id="call_0"),
    turn("tool", "warm", tool_call_id="call_1"),
]


@pytest.fixture
def render(tmp_path):
    def run(source, *chat, tokens=(), parsers=None, **options):
        tiny.write_tokenizer(tmp_path, chat_template=source, specials=tokens)
        template = replace(Tokenizer(tmp_path).chat_template, **parsers or {})
        return template.render(Chat(*chat, **options))

    return run


@pytest.mark.parametrize(
    ("source", "tokens", "calls", "shown", "own"),
    [
        (templates.HERMES, (), HERMES, '"arguments": {"city": "Rome"}', True),
        (templates.STRINGS, (), HERMES, '"arguments": {"city": "Rome"}', True),
        (templates.LLAMA, (), LLAMA, '"parameters": {"city": "Rome"}', True),
        (templates.MISTRAL, (), MISTRAL, '{"city": "Rome"}, "id": "', True),
        (templates.NEW_MISTRAL, (), NEW_MISTRAL, 'weather[ARGS]{"city": "Rome"}', True),
        (templates.PYTHON, (), PYTHON, 'weather(city="Rome")]', True),
        (templates.template(), [LFM.marker], LFM, '"Rome")]<|tool_call_end|>', True),
        (templates.QWEN, (), QWEN, "<parameter=city>\nRome\n", True),
        (templates.GLM, (), GLM, "<arg_value>Rome</arg_value>", True),
        (templates.DEEPSEEK, (), DEEPSEEK, 'weather<｜tool▁sep｜>{"city": "Rome"}', True),
        (templates.KIMI, (), KIMI, "[tool]functions.weather:1warm", True),
        (templates.GEMMA, (), GEMMA, 'call:weather{city:<|"|>Rome<|"|>}', True),
        (templates.template(), [GRANITE.marker], GRANITE, '<|tool_call|>[{"name": "weather"', True),
        (templates.NO_HISTORY, (), HERMES, '{"city": "Rome"}}\n</tool_call>', True),
        (templates.FOREIGN, (), HERMES, '{"city": "Rome"}}\n</tool_call>', False),
        (tiny.TEMPLATE, (), HERMES, "[user] <tool_response>\ncold\n</tool_response>\n\n<", False),
    ],
    ids=lambda value: "",
)
def test_the_format_comes_from_the_template_and_no_history_is_lost(
    render, source, tokens, calls, shown, own
):
    prompt, form = render(source, HISTORY, TOOLS, tokens=tokens)
    assert form.calls is calls
    assert shown in prompt
    places = [prompt.index(word) for word in ("Q", "Oslo", "Rome", "cold", "warm")]
    assert places == sorted(places)
    assert prompt.count(json.dumps(WEATHER, ensure_ascii=False)) == 1
    assert ("You can call these functions" not in prompt) == own
    assert "None" not in prompt


def test_a_template_for_one_call_a_turn_gets_each_call_before_its_own_result(render):
    asked, called, cold, warm = HISTORY
    called = called | {"reasoning": "Plan.", "content": "Wait."}
    prompt, form = render(templates.HARMONY, [asked, called, warm, cold], TOOLS)
    places = [prompt.index(word) for word in ("Plan.", "Wait.", "Oslo", "cold", "Rome", "warm")]
    assert places == sorted(places)
    assert (prompt.count("Plan."), form.calls) == (1, HARMONY)


def test_a_template_that_needs_a_call_before_a_result_loses_no_result(render):
    for history in ([calling("{'a"), HISTORY[2]], [turn("assistant", "A"), HISTORY[2]]):
        assert "cold" in render(templates.HARMONY, [*ASKED, *history], TOOLS)[0]


def test_a_harmony_reply_starts_in_a_header_unless_it_continues_the_answer(render):
    form = render(templates.HARMONY, ASKED)[1]
    assert parse(form, ["<|channel|>analysis<|message|>Hm."]) == [("Thought", "Hm.")]
    chat = [*ASKED, turn("assistant", "It")]
    form = render(templates.HARMONY, chat, continue_final_message=True)[1]
    assert next(iter(ReplyParser(form).push(" is", last=False))).text == " is"
    assert render(templates.HERMES, ASKED, tokens=HARMONY.tags)[1].thinking == "never"


@pytest.mark.parametrize(
    ("ending", "tokens", "thinking", "closing"),
    [
        ("{# [/THINK] #}", ["</think>"], "maybe", "[/THINK]"),
        ("<|channel>thought\n", ["<channel|>"], "begun", "<channel|>"),
        ("<|channel>thought\n<channel|>", [], "never", "<channel|>"),
    ],
)
def test_the_tags_of_the_reasoning_are_the_models_own(render, ending, tokens, thinking, closing):
    form = render(templates.HERMES + ending, ASKED, tokens=tokens)[1]
    assert (form.thinking, form.reasoning.closing) == (thinking, closing)


def test_a_template_may_keep_a_queue_but_not_change_a_message(render):
    queue = "{% set q = [] %}{% set _ = q.append(messages[0].content) %}{{ q.pop(0) }}"
    assert render(queue, ASKED)[0] == "Q"
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages[0].update(role='x') }}", ASKED)


def test_a_flag_overrides_the_format(render):
    prompt, form = render(tiny.TEMPLATE, ASKED, TOOLS, parsers={"tool_call_parser": "pythonic"})
    assert form.calls is PYTHON
    assert '[function_name(parameter="value")]' in prompt


def test_no_tools_and_no_choice_of_them_give_the_plain_prompt(render):
    source = templates.HERMES.replace("if tools", "if tools is not none")
    for tools in (ToolUse.parse([]), ToolUse.parse([{"function": WEATHER}], "none")):
        assert render(source, ASKED, tools) == render(source, ASKED)
    assert render(source, ASKED)[0] == "[user]Q</s>[assistant]"


def test_a_template_for_tools_is_used_only_with_tools(render, tmp_path):
    listed = [
        {"name": "tool_use", "template": templates.LLAMA},
        {"name": "default", "template": "a{{ messages[0].content }}"},
    ]
    assert render(listed, ASKED)[0] == "aQ"
    assert render(listed, ASKED, TOOLS)[1].calls is LLAMA
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(templates.PYTHON)
    assert render("a", ASKED, TOOLS)[1].calls is PYTHON


@pytest.mark.parametrize(("given", "shown"), [("", "{}"), (None, "{}"), ('{"a', r'"{\"a"')])
def test_empty_or_broken_arguments_in_the_history_are_no_error(render, given, shown):
    assert f'"arguments": {shown}}}' in render(templates.HERMES, [*ASKED, calling(given)])[0]


def test_broken_arguments_do_not_reach_a_template_that_needs_an_object(render):
    assert "[weather({'a')]" in render(templates.PYTHON, [*ASKED, calling("{'a'")])[0]


def test_leading_system_turns_are_merged_and_later_ones_stay_in_place(render):
    chat = [turn("system", "A"), turn("developer", "B"), *ASKED, turn("system", "C")]
    start = "[system]A\n\nB</s>[user]Q"
    assert render(templates.HERMES, chat)[0] == f"{start}</s>[system]C</s>[assistant]"
    only_first = templates.HERMES.replace(
        "in messages", "in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"
    )
    assert render(only_first, chat)[0] == f"{start}\n\nC</s>[assistant]"
    never = templates.HERMES.replace("in messages", "in messages if m.role != 'system'")
    assert render(never, chat[:3])[0] == "[user]A\n\nB\n\nQ</s>[assistant]"


def test_a_template_that_refuses_a_system_turn_says_so_and_still_gets_tools(render):
    source = tiny.TEMPLATE.replace("'system', ", "")
    with pytest.raises(RequestError, match="unknown role system"):
        render(source, [turn("system", "A"), *ASKED])
    assert render(source, ASKED, TOOLS)[0].startswith("<s>[user] You can call")


def test_the_final_message_can_be_continued_or_left_closed(render):
    chat, trimming = (
        [*ASKED, turn("assistant", "It is ")],
        tiny.TEMPLATE.replace("nt }}", "nt|trim}}"),
    )
    assert render(trimming, chat, continue_final_message=True)[0].endswith("[assistant] It is ")
    assert render(trimming, chat, add_generation_prompt=False)[0].endswith("It is</s>")
    with pytest.raises(RequestError, match="both"):
        render(trimming, chat, add_generation_prompt=True, continue_final_message=True)


def test_the_prompt_tells_whether_reasoning_may_follow(render):
    def thinking(source, *chat, **options):
        return render(source, *chat or [ASKED], **options)[1].thinking

    assert thinking(templates.HERMES) == "never"
    assert thinking(templates.HERMES, tokens=["</think>"]) == "maybe"
    assert thinking(templates.HERMES, parsers={"reasoning_parser": "qwen3"}) == "maybe"
    assert thinking(templates.THINKING, [turn("user", "<think>")]) == "maybe"
    assert thinking(templates.THINKING, parsers={"reasoning_parser": "none"}) == "never"
    assert thinking(templates.THINKING, variables={"enable_thinking": False}) == "never"
    assert thinking(templates.THINKING + "<think>\n") == "begun"
    begun = [*ASKED, turn("assistant", "<think>Hm")]
    assert thinking(templates.THINKING, begun, continue_final_message=True) == "begun"


@pytest.mark.parametrize("role", ["user", "system"])
def test_where_roles_must_alternate_a_turn_may_still_follow_a_result(render, role):
    chat = [turn("system", "Rules"), *HISTORY]
    assert "[user]Rules\n\nQ</s>" in render(templates.ALTERNATING, chat, TOOLS)[0]
    prompt = render(templates.ALTERNATING, [*chat, turn(role, "More")], TOOLS)[0]
    assert prompt.count("Rules") == 1
    assert prompt.index("[tool]warm</s>") < prompt.index("[user]Rules\n\nMore</s>")
    unanswered = [*ASKED, calling("{}"), turn(role, "Never mind")]
    assert "[user]Never mind" in render(templates.ALTERNATING, unanswered, TOOLS)[0]


def test_a_history_that_a_strict_template_refuses_is_made_to_alternate(render):
    thought, stray = turn("assistant", "", reasoning="Hm"), turn("tool", "late")
    chat = [turn("assistant", "Summary"), turn("user", "A"), thought, stray, turn("user", "B")]
    assert render(templates.ALTERNATING, chat, TOOLS)[0].endswith(
        "[user][earlier turns are left out]</s>[assistant]Summary</s>"
        "[user]A\n\n<tool_response>\nlate\n</tool_response>\n\nB</s>[assistant]"
    )


def test_names_are_written_into_the_text_unless_the_template_shows_them(render):
    chat = [turn("system", "A", name="x"), turn("system", "B", name="y")]
    chat += [turn("user", "Q", name="ada"), turn("assistant", "R", name="bot")]
    start = "[system]x: A\n\ny: B</s>"
    assert render(templates.HERMES, chat)[0].startswith(f"{start}[user]ada: Q</s>[assistant]bot: R")
    assert "bot" not in render(templates.HERMES, [*ASKED, calling("{}") | {"name": "bot"}])[0]
    naming = templates.HERMES.replace("[{{ m.role }}]", "[{{ m.name or m.role }}]")
    assert render(naming, chat)[0].startswith(f"{start}[ada]Q</s>[bot]R")


def test_documents_are_written_into_the_prompt_unless_the_template_shows_them(render):
    def prompt(source, **document):
        return render(source, ASKED, variables={"documents": [document]})[0]

    reading = "{% for d in documents or [] %}[doc]{{ d.text }}{% endfor %}" + templates.HERMES
    assert prompt(reading, text="Fact") == "[doc]Fact[user]Q</s>[assistant]"
    for source, key in ((templates.HERMES, "text"), (reading, "body")):
        assert prompt(source, **{key: "Fact"}).startswith("[system]")
        assert f'{{"{key}": "Fact"}}</s>[user]Q' in prompt(source, **{key: "Fact"})


def test_refusals_older_calls_and_failures_in_the_history_are_kept(render):
    chat = [
        turn("assistant", None, refusal="No."),
        turn("assistant", None, function_call={"name": "f", "arguments": '{"a": 1}'}),
        turn("function", "old", name="f"),
        turn("tool", "gone", status="error"),
        turn("tool", "fine", status="success"),
    ]
    assert render(templates.HERMES, chat)[0] == (
        '[assistant]No.</s>[assistant]<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n'
        "</tool_call></s>[tool]old</s>[tool]Error: gone</s>[tool]fine</s>[assistant]"
    )


def test_a_template_that_shows_only_parts_gets_parts(render):
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }};{% endfor %}{% endfor %}"
    assert render(source, ASKED)[0] == "Q;"


@pytest.mark.parametrize("source", ["{{ prompt }}", "{{ messages[0].value }}:"])
def test_a_template_that_loses_the_text_is_refused(render, source):
    with pytest.raises(RequestError, match="does not show a message's text"):
        render(source, ASKED)
