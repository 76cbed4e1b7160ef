"""The parsers, on replies as models write them, cut in every way."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.text.parts import Call
from jaxllm.text.reply import ReplyForm, ReplyParser
from jaxllm.text.tools import FORMATS
from jaxllm.text.tools.format import PastCall
from jaxllm.text.tools.tool import ToolUse

TOOLS = ToolUse.parse([{"function": {"name": name}} for name in ("f", "g.h")])
VARIANTS = [form for forms in FORMATS.values() for form in forms]
(HERMES,), (_, MISTRAL), (LFM, OLMO, PYTHON), (LLAMA,) = FORMATS.values()
TRICKY = {"s": 'a}]"\\ </tool_call> é', "n": [1, {"m": None}], "t": True}
SOURCE = json.dumps(TRICKY, ensure_ascii=False)
F, G = [("Call", "f"), ("Arguments", SOURCE)], [("Call", "g.h"), ("Arguments", "{}")]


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
    text = calls.write([PastCall("f", each) for each in arguments])
    found = parse(ReplyForm("never", TOOLS, calls), [*text])
    assert found[::2] == [("Call", "f")] * len(arguments)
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
