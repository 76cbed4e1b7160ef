"""Which texts a grammar lets through, and that all of them parse and validate."""

import contextlib
import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from jaxllm.errors import RequestError
from jaxllm.text import structured_output
from jaxllm.text.channels import ChannelForm
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.grammar.schemas import WHITESPACE
from jaxllm.text.reasoning import REASONING_FORMATS
from jaxllm.text.reply import PLAIN, ReplyForm
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools.format import PastCall
from jaxllm.text.tools.tool import ToolUse
from tests import tiny
from tests.text.schemas import SCHEMAS, node
from tests.text.test_reply import ANALYSIS, GEMMA, HARMONY, UNTYPED, VARIANTS, parse

OBJECTS = {f"tool{i}": s for i, s in enumerate(SCHEMAS) if s.get("type") == "object"}
CITY = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
FORMS = [
    *(ReplyForm("maybe", calls=calls) for calls in VARIANTS),
    *(ReplyForm("maybe", reasoning=REASONING_FORMATS[name]) for name in ("mistral", "gemma4")),
    ChannelForm(),
]
TAGS = sorted({tag for form in FORMS for tag in form.tags})
VOCABULARY = 340


class Walker:
    def __init__(self, folder, style, specials):
        tiny.write_tokenizer(folder, style, specials=specials)
        self.tokenizer = Tokenizer(folder)
        self.compiler = structured_output.GrammarCompiler(self.tokenizer, VOCABULARY, [1])
        self.pieces = self.tokenizer.pieces_with(TAGS, True)

    def allowed(self, matcher):
        bits = int.from_bytes(matcher.mask(), "little")
        return [token for token in range(VOCABULARY) if bits >> token & 1]

    def accepts(self, matcher, text):
        matcher, rest = matcher.fork(), text.encode()
        while rest:
            fitting = [
                t
                for t in self.allowed(matcher)
                if self.pieces[t] and rest.startswith(self.pieces[t])
            ]
            if not fitting:
                return False
            token = max(fitting, key=lambda t: len(self.pieces[t]))
            matcher.advance(token)
            rest = rest.removeprefix(self.pieces[token])
        return 1 in self.allowed(matcher)

    def wander(self, matcher, rng):
        """Any allowed token, but more often one that closes something."""
        matcher, detokenizer, text = matcher.fork(), Detokenizer(self.pieces, []), ""
        while True:
            tokens = self.allowed(matcher)
            weights = [30 if self.pieces[t] in b'" } ] ) , ' else 1 for t in tokens]
            (token,) = rng.choices(tokens, weights)
            text += detokenizer.push(token)
            if matcher.advance(token):
                return text + detokenizer.flush()


@pytest.fixture(
    scope="module", params=[("byte-level", ()), ("sentencepiece", TAGS)], ids=["text", "special"]
)
def walker(request, tmp_path_factory):
    return Walker(tmp_path_factory.mktemp("vocabulary"), *request.param)


def tools(schemas, *options, strict=False):
    functions = [{"name": name, "parameters": s, "strict": strict} for name, s in schemas.items()]
    return ToolUse.parse([{"function": function} for function in functions], *options)


@pytest.mark.slow_cases("special-*", but=["*-<tool_call>"])
@pytest.mark.parametrize("calls", VARIANTS, ids=lambda calls: calls.sign or calls.marker)
def test_every_required_call_parses_and_has_valid_arguments(walker, calls):
    form, rng = ReplyForm("never", tools(OBJECTS, "required"), calls), random.Random(0)
    matcher, counts = walker.compiler.compile(form, None), set()
    for _ in range(40):
        found = parse(form, [walker.wander(matcher, rng)])
        assert [kind for kind, _ in found] == ["Call", "Arguments"] * max(len(found) // 2, 1)
        for (_, name), (_, source) in zip(found[::2], found[1::2], strict=True):
            jsonschema.validate(json.loads(source), OBJECTS[name])
        counts.add(len(found) // 2)
    assert 1 in counts


@pytest.mark.slow_cases("special-*", but=["*-<tool_call>"])
@pytest.mark.parametrize("calls", VARIANTS, ids=lambda calls: calls.sign or calls.marker)
@pytest.mark.parametrize(
    ("mode", "parallel", "answer", "expected"),
    [
        ("auto", True, None, "good two prose"),
        ("auto", False, None, "good prose"),
        ("auto", True, CITY, "good two answer"),
        ("required", True, CITY, "good two"),
    ],
)
def test_what_each_choice_of_tools_lets_through(walker, calls, mode, parallel, answer, expected):
    good = PastCall("f", {"name": "Oslo"})
    texts = {
        "good": calls.write([good]),
        "two": calls.write([good, good]),
        "bad": calls.write([PastCall("f", {"age" if calls in UNTYPED else "name": 5})]),
        "unknown": calls.write([PastCall("g", good.arguments)]),
        "prose": "No need <for> a [call].",
    } | ({"answer": '{"name": "fine"}'} if answer else {})
    thought = "<think>\nNot <yet>: {}.\n</think>\n\n"
    for thinking, openings in (("never", [""]), ("maybe", ["", thought]), ("begun", [thought[7:]])):
        form = ReplyForm(thinking, tools({"f": CITY}, mode, None, parallel, strict=True), calls)
        matcher = walker.compiler.compile(
            form, answer and structured_output.from_schema(answer, WHITESPACE)
        )
        for opening in openings:
            passed = [
                name for name, text in texts.items() if walker.accepts(matcher, opening + text)
            ]
            assert passed == expected.split(), (thinking, opening)


@pytest.mark.parametrize("calls", [*UNTYPED, GEMMA], ids=["qwen", "glm47", "glm45", "gemma"])
def test_a_string_with_no_quotes_is_held_to_its_schema(walker, calls):
    cases = [
        ({"type": "string"}, ['a "b"\n<c>', ""], [calls.write([PastCall("f", {"x": "a"})])]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "aé\n"], ["a", "abcd"]),
        ({"type": "string", "pattern": r"^\d/\d$"}, ["1/2"], ["1/23", "a"]),
        ({"description": "Anything."}, ["a b", [1]], []),
        ({"type": "string", "pattern": "b+"}, ["abc"], ["ac"]),
        ({"anyOf": [{"enum": ["a", "ab"]}, {"type": "null"}]}, ["a", "ab", None], ["b"]),
    ]
    for schema, good, bad in cases:
        parameters = {"properties": {"x": schema}, "required": ["x"]}
        use = tools({"f": parameters}, "required", None, False, strict=True)
        matcher = walker.compiler.compile(ReplyForm("never", use, calls), None)
        texts = [calls.write([PastCall("f", {"x": value})]) for value in good + bad]
        accepted = [walker.accepts(matcher, text) for text in texts]
        assert accepted == [True] * len(good) + [False] * len(bad), schema


def test_gemmas_grammar_keeps_its_own_syntax_inside_lists_and_objects(walker):
    schema = {"properties": {"to": {"type": "array", "items": CITY, "maxItems": 2}}}
    for use, most in ((tools({"f": schema}, strict=True), 2), (tools({"f": schema}), 3)):
        form = ReplyForm("never", replace(use, well_formed=True), GEMMA)
        matcher = walker.compiler.compile(form, None)
        for count in range(4):
            text = GEMMA.write([PastCall("f", {"to": [{"name": "Oslo"}] * count})])
            assert walker.accepts(matcher, text) == (count <= most)


@pytest.mark.parametrize(
    ("mode", "answer", "expected"),
    [
        ("auto", None, "good usual remark prose answer"),
        ("auto", CITY, "good usual answer"),
        ("required", None, "good usual"),
    ],
)
def test_what_harmonys_grammar_lets_through(walker, mode, answer, expected):
    good = HARMONY.write([PastCall("f", {"name": "Oslo"})])
    texts = {
        "good": good,
        "usual": '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"name": "a"}',
        "bad": HARMONY.write([PastCall("f", {"name": 5})]),
        "remark": f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{good}",
        "prose": "<|channel|>final<|message|>No need.",
        "answer": '<|channel|>final<|message|>{"name": "fine"}',
        "bare": "No header.",
    }
    form = ChannelForm("maybe", tools({"f": CITY}, mode, strict=True), HARMONY)
    wanted = answer and structured_output.from_schema(answer, WHITESPACE)
    matcher = walker.compiler.compile(form, wanted)
    for opening in ("", ANALYSIS):
        passed = [name for name, text in texts.items() if walker.accepts(matcher, opening + text)]
        assert passed == expected.split()


@pytest.mark.parametrize(
    ("name", "thought"),
    [("mistral", "[THINK]Hm.[/THINK]"), ("gemma4", "<|channel>thought\nHm.<channel|>")],
)
def test_a_structured_output_follows_reasoning_in_any_tags(walker, name, thought):
    form = ReplyForm("maybe", reasoning=REASONING_FORMATS[name])
    matcher = walker.compiler.compile(form, structured_output.from_choice(["yes"]))
    assert [walker.accepts(matcher, thought + text) for text in ("yes", "no")] == [True, False]


def test_definitions_that_every_property_would_repeat_are_refused_early(walker):
    properties = {
        f"p{index}": {"$ref": "#/$defs/large", "title": f"{index}"} for index in range(999)
    }
    schema = {"properties": properties, "$defs": {"large": {"enum": list(range(20_000))}}}
    form = ReplyForm("never", tools({"f": schema}, strict=True), UNTYPED[0])
    with pytest.raises(RequestError, match="over 2 MiB"):
        walker.compiler.compile(form, None)


def test_an_object_ends_with_its_properties_unless_the_schema_says_otherwise(walker):
    def accepts(schema, text):
        matcher = walker.compiler.compile(PLAIN, structured_output.from_schema(schema, WHITESPACE))
        return walker.accepts(matcher, text)

    more = '{"name": "a", "age": 1}'
    assert not accepts(CITY, more)
    assert accepts(CITY | {"additionalProperties": True}, more)
    assert accepts({"allOf": [CITY, {"properties": {"age": {}}, "required": ["age"]}]}, more)
    assert accepts(CITY, '{\n  "name": "a"\n}')
    assert not accepts(CITY, '{\n\n"name": "a"}')


@pytest.mark.parametrize("calls", VARIANTS, ids=lambda calls: calls.sign or calls.marker)
def test_a_tools_schema_may_refer_to_itself(walker, calls):
    form = ReplyForm("never", tools({"f": node("#")}, "required", strict=True), calls)
    matcher, arguments = walker.compiler.compile(form, None), {"value": 1, "next": None}
    for _ in range(3):
        arguments = {"value": 2, "next": arguments}
    is_keyed = calls in (*UNTYPED, GEMMA)  # these take JSON where a schema is beyond them
    text = calls.write([PastCall("f", json.dumps(arguments) if is_keyed else arguments)])
    text = re.sub(r"f\(.*\)", f"f(**{json.dumps(arguments)})", text)
    assert walker.accepts(matcher, text)
    assert not walker.accepts(matcher, text.replace("1", "11"))


@pytest.mark.parametrize("calls", VARIANTS, ids=lambda calls: calls.sign or calls.marker)
def test_under_auto_a_tool_that_is_not_strict_takes_any_object(walker, calls):
    given = [{"function": {"name": n, "parameters": CITY, "strict": n == "f"}} for n in "fg"]
    form = ReplyForm("never", ToolUse.parse(given), calls)
    matcher = walker.compiler.compile(form, None)
    texts = [form.calls.write([PastCall(name, {"age": 1, "name": "a"})]) for name in "fg"]
    assert [walker.accepts(matcher, text) for text in texts] == [False, True]


def test_what_cannot_be_enforced_is_refused_unless_a_tool_is_not_strict(walker):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    loose = {"properties": schema["properties"] | {"b": {"pattern": "^(?!x)"}}, "required": None}
    with pytest.raises(RequestError, match="uniqueItems"):
        walker.compiler.compile(PLAIN, structured_output.from_schema(schema, None))
    form = ReplyForm("never", tools({"f": loose}, "required"), VARIANTS[0])
    matcher = walker.compiler.compile(form, None)
    assert walker.accepts(matcher, form.calls.write([PastCall("f", {"a": [1]})]))
    with pytest.raises(RequestError, match=r"tools' schemas.*uniqueItems"):
        walker.compiler.compile(
            ReplyForm("never", tools({"f": schema}, strict=True), form.calls), None
        )


@pytest.mark.parametrize(
    ("keywords", "value"),
    [
        ({"type": "string", "pattern": "^(?<!x)a$"}, "b"),
        ({"type": "string", "pattern": r"^\cA$"}, "b"),
        ({"type": "string", "pattern": "(a{999}){999}"}, "b"),
        ({"type": "integer", "minimum": -(2**63)}, -5),
        ({"type": "number", "maximum": 1.7976931348623157e308, "minimum": -1.8e300}, 0.5),
        ({"type": "str"}, "b"),
        ({"$ref": "file:///other.json"}, 1),
        ({"type": "object", "patternProperties": {"^(?!x)": {}}}, {"b": 1}),
    ],
)
def test_what_is_not_strict_loses_only_the_keyword_that_cannot_be_enforced(walker, keywords, value):
    schema = {"type": "object", "properties": {"a": keywords, "b": {"pattern": "^[0-9]$"}}}
    with pytest.raises(RequestError, match=r"strict: false"):
        walker.compiler.compile(PLAIN, structured_output.from_schema(schema, None))
    lenient = structured_output.from_schema({"x-guidance": {"lenient": True}} | schema, WHITESPACE)
    form = ReplyForm("never", tools({"f": schema}, "required"), VARIANTS[0])
    for matcher, write in (
        (walker.compiler.compile(PLAIN, lenient), json.dumps),
        (walker.compiler.compile(form, None), lambda a: form.calls.write([PastCall("f", a)])),
    ):
        assert walker.accepts(matcher, write({"a": value, "b": "1"}))
        assert not walker.accepts(matcher, write({"a": value, "b": "x"}))


def test_a_tool_whose_schema_is_broken_does_not_loosen_the_others(walker):
    broken = {"properties": {"a": {"$ref": "#/nowhere"}}}
    form = ReplyForm("never", tools({"f": broken, "g": CITY}, "required"), VARIANTS[0])
    matcher = walker.compiler.compile(form, None)
    texts = [form.calls.write([PastCall(name, {"z": 1})]) for name in "fg"]
    assert [walker.accepts(matcher, text) for text in texts] == [True, False]


@pytest.mark.parametrize(("name", "known"), [("path", False), ("binary", False), ("date", True)])
def test_an_unknown_format_is_an_annotation(walker, name, known):
    wanted = structured_output.from_schema({"type": "string", "format": name}, None)
    assert walker.accepts(walker.compiler.compile(PLAIN, wanted), '"x"') != known


@pytest.mark.parametrize(
    ("pattern", "refused"),
    [
        ("((a{99}){99}b){99}", True),
        ("x?([(]{999}){999,}", True),
        (r"(\d{4}-){4}\({999}(a{0,999}){999}\x{1F600}\u{100001}", False),
    ],
)
def test_a_pattern_that_must_repeat_without_end_is_refused_before_it_is_compiled(pattern, refused):
    for make in (
        structured_output.from_regex,
        lambda regex: structured_output.from_source(f"start: /{regex}/"),
    ):
        with pytest.raises(RequestError, match="repeat") if refused else contextlib.nullcontext():
            make(pattern)


@pytest.mark.parametrize("regex", [r"(?<=a)b", "(a{1000}){1000}"])
def test_an_unenforceable_pattern_gets_the_advice_for_its_type_of_tool(walker, regex):
    def refusal(use):
        with pytest.raises(RequestError, match="cannot enforce") as caught:
            walker.compiler.compile(ReplyForm("never", use, VARIANTS[0]), None)
        return "strict: false" in str(caught.value), "`description`" in str(caught.value)

    wanted = {"grammar": {"syntax": "regex", "definition": regex}}
    custom = {"type": "custom", "custom": {"name": "f", "format": wanted}}
    assert refusal(ToolUse.parse([custom])) == (False, True)
    schema = CITY | {"properties": {"name": {"type": "string", "pattern": regex}}}
    assert refusal(tools({"f": schema}, strict=True)) == (True, False)


def test_repeats_are_counted_through_the_names_of_rules():
    with pytest.raises(RequestError, match="repeat"):
        structured_output.from_source('start: B{99}\nB: A~99\nA: "a"{99}')


def test_a_prefill_cannot_take_long_or_start_a_call_that_is_required(walker, monkeypatch):
    with pytest.raises(RequestError, match="cannot start one"):
        ReplyForm("never", tools({"f": CITY}, "required"), VARIANTS[0], "<tool_call>\n{")
    monkeypatch.setattr("jaxllm.text.grammar.prefill.SECONDS", -1)
    with pytest.raises(RequestError, match="to read the final message"):
        walker.compiler.compile(ReplyForm(prefill="a"), structured_output.from_regex("a+"))


@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ('{"name": "O', 'slo"}'),
        ('\n{"name":', ' "a"}'),
        ('```json\n{"na', 'me": "a"}'),
        ("In JSON [sic]: ", '{"name": "a"}'),
        ('{"name": "a"}', ""),
        ('See [1] "it": {\r\n\r\n"name":  "]  ', 'a"}'),
    ],
)
def test_the_grammar_goes_on_from_a_prefill(walker, prefill, rest):
    wanted = structured_output.from_schema(CITY, WHITESPACE)
    assert walker.accepts(walker.compiler.compile(ReplyForm(prefill=prefill), wanted), rest)
    with pytest.raises(RequestError, match="does not allow"):
        walker.compiler.compile(ReplyForm(prefill='{"age":'), wanted)


PATCH = r"""
start: "*** Begin" LF hunk+ "*** End"i LF?  // a comment, with a " in it
hunk: "+" /(.*)/ LF -> added
    | "@" ["-"] ("0".."3" | "#")~2..3 LF
%import common.LF
"""
SUMS = 'start: NUMBER (PLUS NUMBER)*\nPLUS: "p" "l"\n%import common.NUMBER\n%ignore " "'


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (PATCH, '*** Begin\n+a "\\\n@-0#\n*** end', ["*** Begin\n*** End", "*** Begin\n@4"]),
        (SUMS, " 1.5e3 pl  2", ["1 p l 2", "1 2", "1pl"]),
    ],
)
def test_a_custom_tools_input_follows_its_grammar(walker, source, good, bad):
    def matcher(definition):
        wanted = {"type": "grammar", "grammar": {"syntax": "lark", "definition": definition}}
        use = ToolUse.parse([{"type": "custom", "custom": {"name": "f", "format": wanted}}])
        return walker.compiler.compile(ReplyForm("never", use, VARIANTS[0]), None)

    # llguidance's own reading of the grammar is the reference.
    alone = walker.compiler.compile(
        PLAIN, structured_output.from_source(source.replace('End"i', 'end"'))
    )
    for text in (good.lstrip(), *bad):
        call = VARIANTS[0].write([PastCall("f", {"input": text})])
        assert (
            walker.accepts(matcher(source), call)
            == walker.accepts(alone, text)
            == (text not in bad)
        )
    with pytest.raises(RequestError, match="a rule contains itself"):
        matcher('start: "(" start? ")"')


def test_a_slow_grammar_is_paused_and_resumed_until_it_is_done(monkeypatch):
    source = 'root ::= "a" | "b"' + "\n" * 5000
    monkeypatch.setattr("jaxllm.text.grammar.trial.BRIEF_SECONDS", 0)
    monkeypatch.setattr("jaxllm.text.grammar.trial.BUSY_CORES", -1)
    monkeypatch.setattr("jaxllm.text.grammar.trial.SHARE", 0.5)
    assert structured_output.from_source(source) == structured_output.from_source(source.strip())
