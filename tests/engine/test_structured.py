"""Structured outputs from a model with random weights, which has no wish to write JSON."""

import json
import re

import jsonschema
import pytest

from jaxllm import JaxllmError, SamplingParams, StructuredOutputsParams
from tests.helpers import assert_empty, reschedule
from tests.text.schemas import SCHEMAS


def guided(max_tokens=400, **settings):
    kinds = "json", "json_object", "regex", "choice", "grammar", "disable_any_whitespace"
    wanted = {kind: settings.pop(kind) for kind in kinds if kind in settings}
    wanted = StructuredOutputsParams(**wanted)
    return SamplingParams(max_tokens=max_tokens, structured_outputs=wanted, **settings)


def outputs(results):
    return [output for result in results for output in result.outputs]


def assert_valid_outputs(llm, prompt):
    params = [guided(json=schema, n=10, seed=seed) for seed, schema in enumerate(SCHEMAS)]
    results = llm.generate([prompt] * len(SCHEMAS), params)
    for schema, result in zip(SCHEMAS, results, strict=True):
        for output in result.outputs:
            assert output.finish_reason == "stop"
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(output.text), schema, format_checker=checker)
    assert len(outputs(results)) == 200
    assert len({output.text for output in outputs(results)}) > 150


def test_200_sampled_outputs_under_20_schemas_all_validate(llm):
    assert_valid_outputs(llm, "a")


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"[a-c]{3}/\d\d(😀|é)"}, r"[a-c]{3}/\d\d(😀|é)"),
        ({"choice": ["yes", "yes sir", 'n"o', "</s>"]}, 'yes|yes sir|n"o|</s>'),
        ({"choice": [f"w{i}" for i in range(5000)]}, r"w\d+"),
        ({"grammar": '?start: "(" start ")" | /[xy]/'}, r"\(*[xy]\)*"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | [0-9]'}, r"SELECT [a\d]"),
        ({"grammar": r'root ::= "\u0041" [\u00e0-\u00e3]' + " " * 5000}, "A[à-ã]"),
        ({"json": json.dumps(SCHEMAS[1]), "disable_any_whitespace": True}, r"\{\S*\}"),
    ],
    ids=lambda value: next(iter(value)),
)
@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 0},
        {"seed": 0, "min_p": 0.9, "min_tokens": 50, "logit_bias": {1: 100}, "ignore_eos": True},
        {"use_beam_search": True},
    ],
    ids=["plain", "detailed", "beams"],
)
def test_each_kind_holds_under_each_way_to_choose(llm, wanted, pattern, settings):
    for output in outputs(llm.generate("a", guided(n=3, **wanted, **settings))):
        assert output.finish_reason == "stop"
        assert re.fullmatch(pattern, output.text)


def test_a_mixed_batch_gives_each_its_solo_bits_also_when_preempted(llm):
    params = [guided(json=schema, seed=1) for schema in SCHEMAS[:6]]
    params += [SamplingParams(max_tokens=60, seed=2), SamplingParams(temperature=0, logprobs=2)]
    prompts = [[5 + index] * 20 for index in range(len(params))]
    reschedule(llm, run_ahead=False)
    alone = [llm.generate(*pair)[0].outputs for pair in zip(prompts, params, strict=True)]
    scheduler = reschedule(llm, blocks=14, budget=24)
    assert [result.outputs for result in llm.generate(prompts, params)] == alone
    assert scheduler.num_preemptions
    assert_empty(scheduler)
    assert not llm._engine._masks.constrained


def test_logprobs_are_the_models_own(llm):
    (result,) = llm.generate([5], guided(choice=["hello"]))
    (output,) = result.outputs
    (scored,) = llm.generate(
        [5, *output.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=0)
    )
    each = zip(scored.prompt_logprobs[1:], output.token_ids, strict=True)
    assert output.cumulative_logprob == sum(entries[token].logprob for entries, token in each) < -5


def test_a_stop_token_of_the_requests_own_may_end_a_text_that_is_whole(llm):
    params = guided(regex="aaab*", stop_token_ids=[0], logit_bias={0: 100, 1: -100})
    (output,) = outputs(llm.generate("a", params))
    assert (output.text, output.stop_reason) == ("aaa", 0)


def test_an_output_that_runs_out_of_tokens_says_so(llm):
    (output,) = outputs(llm.generate("a", guided(3, regex="a{9}")))
    assert (output.text, output.finish_reason) == ("aaa", "length")


def test_a_grammar_that_leads_nowhere_fails_alone(llm, caplog):
    dead, sound = outputs(llm.generate(["a", "a"], [guided(grammar=TOO_HARD), guided(regex="ok")]))
    assert (dead.finish_reason, sound.text) == ("error", "ok")
    assert "cannot follow the grammar" in caplog.text


CHAIN = {str(i): {"items": {"$ref": f"#/$defs/{(i + 1) % 5000}"}} for i in range(5000)}
TOO_HARD = 'start: "x" /[ab]/ wide\nwide: ' + " | ".join(f'"c" "{i}"' for i in range(9000))


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"choice": []}, "one or more"),
        ({"choice": "ab"}, "cannot take a str"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"type": "text"}}, "text"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": json.loads('{"items":' * 101 + "{}" + "}" * 101)}, "100 levels"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": "a" * 3_000_000}, "over 2 MiB"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "references run too deep"),
        ({"json": {"$ref": "#"}}, "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_with_its_cause(llm, wanted, message):
    with pytest.raises(JaxllmError, match=message):
        llm.generate("a", guided(**wanted))
