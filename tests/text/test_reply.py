"""The parsers, on replies as models write them, cut in every way."""

import itertools
import json
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.options import ReasoningParser, ToolCallParser
from jaxllm.text.channels import ChannelForm
from jaxllm.text.parts import Call
from jaxllm.text.reasoning import REASONING_FORMATS
from jaxllm.text.reply import ReplyForm, ReplyParser
from jaxllm.text.tools import ALL_FORMATS, FORMATS
from jaxllm.text.tools.format import PastCall
from jaxllm.text.tools.tool import ToolUse

TOOLS = ToolUse.parse([{"function": {"name": name}} for name in ("f", "g.h")])
(
    HERMES,
    MISTRAL,
    LLAMA,
    QWEN,
    GLM,
    OLD_GLM,
    DEEPSEEK,
    OLD_DEEPSEEK,
    KIMI,
    GEMMA,
    GRANITE,
    HARMONY,
) = (
    FORMATS[name][-1]
    for name in (
        *("hermes", "mistral", "llama3_json", "qwen3_coder", "glm47", "glm45", "deepseek_v31"),
        *("deepseek_v3", "kimi_k2", "gemma4", "granite", "openai"),
    )
)
LFM, OLMO, PYTHON = FORMATS["pythonic"]
VARIANTS = [HERMES, *(form for form in ALL_FORMATS if form not in (HERMES, HARMONY))]
UNTYPED = QWEN, GLM, OLD_GLM  # in which only a schema tells a string from a number
TRICKY = {"s": 'a}]"\\ </tool_call> é', "n": [1, {"m": None}], "t": True}
SOURCE = json.dumps(TRICKY, ensure_ascii=False)
F, G = [("Call", "f"), ("Arguments", SOURCE)], [("Call", "g.h"), ("Arguments", "{}")]
CUT_SHORT = ("Arguments", '{"a": 1')


def parse(form, pieces):
    parser, found = ReplyParser(form), []
    for index, piece in enumerate(pieces):
        for part in parser.push(piece, last=index == len(pieces) - 1):
            kind = type(part).__name__
            if isinstance(part, Call):
                found.append((kind, part.name))
            elif found and found[-1][0] == kind:
                found[-1] = kind, found[-1][1] + part.text
            else:
                found.append((kind, part.text))
    return found


def assert_parts(form, text, expected):
    assert parse(form, [text]) == expected
    assert parse(form, [*text, ""]) == expected
    for cut in range(len(text)):
        assert parse(form, [text[:cut], text[cut:]]) == expected


@pytest.mark.parametrize(
    ("calls", "text", "expected"),
    [
        (
            HERMES,
            f'Let me see.\n<tool_call>\n{{"name": "f", "arguments": {SOURCE}}}\n</tool_call>\n'
            '<tool_call>{"name":"g.h"}</tool_call> Done. ',
            [("Text", "Let me see."), *F, *G, ("Text", "Done. ")],
        ),
        (HERMES, f'<tool_call>{{"arguments": {SOURCE}, "name": "f"}}', F),
        (HERMES, f'<tool_call>{{"name": "f", "arguments": {json.dumps(SOURCE)}}}</tool_call>', F),
        (HERMES, f'<tool_call>{{"name": "f", "arguments": {SOURCE}\n</tool_call>', F),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": [', [F[0], ("Arguments", '{"a": [')]),
        (
            LLAMA,
            f' {{"name": "f", "parameters": {SOURCE}}}; {{"parameters": {{}}, "name": "g.h"}}',
            F + G,
        ),
        (LLAMA, f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {SOURCE}}}', F),
        (
            MISTRAL,
            f'Yes.[TOOL_CALLS] [{{"name": "f", "arguments": {SOURCE}, "id": "a1"}}, '
            '{"name": "g.h", "arguments": {}}]',
            [("Text", "Yes."), *F, *G],
        ),
        (MISTRAL, f"[TOOL_CALLS]f[CALL_ID]a1[ARGS]{SOURCE}[TOOL_CALLS]g.h[ARGS]{{}}", F + G),
        (PYTHON, f"[f(s={TRICKY['s']!r}, n = [1, {{'m': null}}], t=True,), g.h()]", F + G),
        (PYTHON, f"[f(**{SOURCE})]", F),
        (PYTHON, "[f(from=exit(), n=12", [F[0], ("Arguments", '{"from": "exit()"')]),
        (PYTHON, "[f('Oslo')]", [F[0], ("Arguments", "{'Oslo'")]),
        (LFM, "<|tool_call_start|>[g.h()]<|tool_call_end|>Wait.", [*G, ("Text", "Wait.")]),
        (OLMO, "<function_calls>g.h()\ng.h()</function_calls>", G + G),
        (
            QWEN,
            f"So.\n\n<tool_call>\n<function=f>\n<parameter=s>\n{TRICKY['s']}\n</parameter>\n"
            '<parameter=n>[1, {"m": null}]</parameter><parameter=t>\nTrue\n</parameter>\n'
            "</function>\n</tool_call>\n<tool_call><function=g.h></function></tool_call>\n",
            [("Text", "So."), *F, *G],
        ),
        (QWEN, f"<tool_call><function=f>\n{SOURCE}\n</function></tool_call>", F),
        (QWEN, "<tool_call><function=f><parameter=a>1</parameter>\n", [F[0], CUT_SHORT]),
        (
            GLM,
            f"<tool_call>f<arg_key>s</arg_key><arg_value>{TRICKY['s']}</arg_value>\n"
            '<arg_key>n</arg_key>\n<arg_value>[1, {"m": null}]</arg_value>'
            "<arg_key>t</arg_key><arg_value>true</arg_value></tool_call><tool_call>g.h</tool_call>",
            F + G,
        ),
        (
            DEEPSEEK,
            f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{SOURCE}<｜tool▁call▁end｜>"
            "<｜tool▁call▁begin｜>g.h<｜tool▁sep｜><｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            F + G,
        ),
        (
            OLD_DEEPSEEK,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
            f"```json\n{SOURCE}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            F,
        ),
        (
            KIMI,
            "<|tool_calls_section_begin|>\n<|tool_call_begin|> functions.f:12 "
            f"<|tool_call_argument_begin|> {SOURCE} <|tool_call_end|><|tool_call_begin|>g.h:13"
            "<|tool_call_argument_begin|>{}<|tool_call_end|>\n<|tool_calls_section_end|>",
            F + G,
        ),
        (
            GEMMA,
            f'<|tool_call>call:f{{s:<|"|>{TRICKY["s"]}<|"|>,n:[1,{{m:None}}], "t": true}}'
            "<tool_call|><|tool_call>call:g.h{}<tool_call|>",
            F + G,
        ),
        (GEMMA, "<|tool_call>call:f{a:1<tool_call|>", [F[0], CUT_SHORT]),
        (GRANITE, f'<|tool_call|>[{{"name": "f", "arguments": {SOURCE}}}]', F),
    ],
)
def test_calls_are_read_however_the_text_is_cut(calls, text, expected):
    assert_parts(ReplyForm("maybe", TOOLS, calls), text, expected)


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (HERMES, "  a < b, and <tool_call> is a tag. <tool_c"),
        (HERMES, '<tool_call>{"name": 5}</tool_call>'),
        (HERMES, '<tool_call>\n{"nam'),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, '{"age": 3, "name": "f"}'),
        (MISTRAL, "[TOOL_CALLS] [1]"),
        (PYTHON, "[print(1), 2]\n"),
        (PYTHON, "f(x=1)"),
        (QWEN, "Write <tool_call> and then <function=f>."),
        (GLM, "The <tool_call> tag opens a call."),
        (GEMMA, "<|tool_call>call:f("),
        (KIMI, "<|tool_calls_section_begin|>f:0{}"),
    ],
)
def test_what_is_no_call_stays_text_to_the_letter(calls, text):
    assert_parts(ReplyForm("maybe", TOOLS, calls), text, [("Text", text)])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("maybe", "\n<think>\nHm.\n</think>\n\nSo. ", [("Thought", "Hm."), ("Text", "So. ")]),
        ("maybe", "<think>\n\n</think>\nSo.", [("Text", "So.")]),
        ("maybe", "<think><tool_call>{} </thi", [("Thought", "<tool_call>{} </thi")]),
        ("maybe", " Say <think>.", [("Text", " Say <think>.")]),
        ("begun", 'Hm.</think><tool_call>{"name": "g.h"}', [("Thought", "Hm."), *G]),
        ("never", "<think>Hm.</think>", [("Text", "<think>Hm.</think>")]),
    ],
)
def test_reasoning_is_split_from_the_text(thinking, text, expected):
    assert_parts(ReplyForm(thinking, TOOLS, HERMES), text, expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [("mistral", "[THINK]Hm.[/THINK]So."), ("gemma4", "<|channel>thought\nHm.\n<channel|>So.")],
)
def test_other_models_have_other_tags_for_reasoning(name, text):
    form = ReplyForm("maybe", reasoning=REASONING_FORMATS[name])
    assert_parts(form, text, [("Thought", "Hm."), ("Text", "So.")])


def test_the_flags_offer_every_format():
    assert set(get_args(ToolCallParser)) == {"auto", *FORMATS}
    assert set(get_args(ReasoningParser)) == {"auto", "none", *REASONING_FORMATS}


@pytest.mark.parametrize("calls", [HERMES, QWEN, KIMI], ids=["hermes", "qwen", "kimi"])
def test_calls_inside_the_reasoning_count_if_they_end_the_reply(calls):
    form, call = ReplyForm("begun", TOOLS, calls), calls.write([PastCall("g.h", {})] * 2)
    for ending in ("", "\n</think>\n"):
        assert_parts(form, f"Hm.\n{call}{ending}", [("Thought", "Hm."), *G, *G])
    assert_parts(form, f"{call} No.</think>", [("Thought", f"{call} No.")])
    assert_parts(form, f"{call}</think>{call}", [("Thought", call), *G, *G])
    strict = ToolUse.parse([{"function": {"name": "g.h", "strict": True}}])
    assert_parts(ReplyForm("begun", strict, calls), f"{call}</think>", [("Thought", call)])


def test_a_draft_with_an_open_string_does_not_swallow_the_answer():
    draft = '<tool_call>{"name": "f", "arguments": {"a": "'
    expected = [("Thought", draft), ("Text", "So.")]
    assert_parts(ReplyForm("begun", TOOLS, HERMES), f"{draft}</think>So.", expected)


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>So.", [("Thought", "Hm."), ("Text", "So.")]),
        (f"{ANALYSIS * 2}<|chan", [("Thought", "Hm.\n\nHm.")]),
        (f" to=functions.f<|channel|>commentary json<|message|>{SOURCE}<|call|>", F),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>analysis to=g.h <|constrain|>json<|message|>{}",
            [("Text", "Wait."), *G],
        ),
        ("<|channel|>commentary to=python<|message|>1 + 1", [("Thought", "1 + 1")]),
        ("No header.", [("Text", "No header.")]),
    ],
)
def test_harmony_is_read_by_channel_and_recipient(text, expected):
    assert_parts(ChannelForm("maybe", TOOLS, HARMONY), text, expected)


@pytest.mark.parametrize("calls", UNTYPED, ids=["qwen", "glm47", "glm45"])
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, ' "a"\n\n', ' "a"\n\n'),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "true", "true"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "[12]", "[12]"),
        ({"type": "string", "format": "date"}, '"2020-01-02"', "2020-01-02"),
        ({"type": "string", "format": "date"}, "2020-01-02", "2020-01-02"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "integer"}, "many", "many"),
        ({}, "1, 2", "1, 2"),
        ({"minLength": 1}, '"a"', "a"),
        ({"$ref": "#/properties/x"}, "1.5", 1.5),
    ],
)
def test_a_value_gets_its_type_from_the_schema(calls, schema, text, expected):
    parameters = {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}
    tools = ToolUse.parse([{"function": {"name": "f", "parameters": parameters}}])
    arguments = ("Arguments", json.dumps({"x": expected}))
    written = calls.write([PastCall("f", {"x": text})])
    assert_parts(ReplyForm("never", tools, calls), written, [F[0], arguments])


@pytest.mark.parametrize("calls", [*UNTYPED, GEMMA], ids=["qwen", "glm47", "glm45", "gemma"])
def test_a_string_is_passed_on_before_it_ends(calls):
    parameters = {"properties": {"x": {"type": "string"}}}
    tools = ToolUse.parse([{"function": {"name": "f", "parameters": parameters}}])
    start = calls.write([PastCall("f", {"x": 'a "long" text'})]).partition(" text")[0]
    parts = ReplyParser(ReplyForm("never", tools, calls)).push(start, last=False)
    assert "".join(part.text for part in parts[1:]) == r'{"x": "a \"long\"'


def test_arguments_and_plain_json_are_passed_on_before_they_end():
    parser = ReplyParser(ReplyForm("never", TOOLS, HERMES))
    assert (
        parser.push('<tool_call>{"name": "f", "arguments": {"a": "lo', False)[1].text[-3:] == '"lo'
    )
    assert ReplyParser(ReplyForm("never", TOOLS, LLAMA)).push('{"age": 3', False)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(
    st.sampled_from(VARIANTS), st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1)
)
def test_each_format_reads_what_it_writes(calls, arguments):
    def tool(name, own):
        strings = {key: {"type": "string"} for key in own if isinstance(own[key], str)}
        return {"function": {"name": name, "parameters": {"properties": strings}}}

    names = [f"f{index}" for index in range(len(arguments))]
    text = calls.write(list(map(PastCall, names, arguments)))
    tools = ToolUse.parse(list(map(tool, names, arguments)))
    found = parse(ReplyForm("never", tools, calls), [*text])
    assert found[::2] == [("Call", name) for name in names]
    assert [json.loads(source) for _, source in found[1::2]] == arguments


@given(st.sampled_from(VARIANTS), st.data())
def test_a_damaged_reply_also_reads_the_same_however_it_is_cut(calls, data):
    text = "<think>a</think> " + calls.write([PastCall("f", TRICKY), PastCall("g.h", {})]) + " b"
    places = st.integers(0, len(text))
    for at, count, insert in data.draw(
        st.lists(st.tuples(places, st.integers(0, 9), st.text("{}[](),:\"'\\< \n", max_size=2)))
    ):
        text = text[:at] + insert + text[at + count :]
    cuts = [0, *sorted(data.draw(st.lists(places))), len(text) + 999]
    form = ReplyForm("maybe", TOOLS, calls)
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
    assert parse(form, pieces) == parse(form, [*text, ""]) == parse(form, [text])
