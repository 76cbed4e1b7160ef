"""Models whose tags for calls and reasoning are special tokens, through OpenAI's client."""

import json

import jsonschema
import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.text.tools.harmony import TAGS
from tests import tiny
from tests.api.conftest import in_thread
from tests.text import templates
from tests.text.schemas import number, record, text

TRIP = record(city=text(), days=number(1, 9))
TOOLS = [{"type": "function", "function": {"name": "plan", "parameters": TRIP}}]
GEMMA_TAGS = "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"
GLM_TAGS = "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
MODELS = {
    "gemma": (templates.GEMMA, GEMMA_TAGS, "<|channel>"),
    "glm": (templates.GLM, (*GLM_TAGS, "<think>", "</think>"), "<think>"),
    "harmony": (templates.HARMONY, TAGS, "analysis"),
}


@pytest.mark.parametrize(("template", "tags", "opening"), MODELS.values(), ids=MODELS)
def test_reasoning_ends_at_its_budget_and_a_valid_call_follows(tmp_path, template, tags, opening):
    tiny.write_checkpoint(tmp_path)
    tiny.write_tokenizer(tmp_path, specials=tags, chat_template=template)
    llm = LLM(tmp_path, max_num_seqs=1, max_num_batched_tokens=64)
    # With these biases the model opens its reasoning, and would never close it by itself.
    tokenizer = llm._engine.requests.tokenizer
    bias = {tokenizer.token_id(own): 100 for own in (opening, "<|channel|>", "a")}
    bias.pop(None, None)
    with in_thread(llm) as server:
        stream = server.client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": "Q"}],
            tools=TOOLS,
            tool_choice={"type": "function", "function": {"name": "plan"}},
            temperature=0,
            logit_bias=bias,
            stream=True,
            extra_body={"thinking_token_budget": 12},
        )
        deltas = [chunk.choices[0].delta for chunk in stream]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "a" * 12
    assert not any(delta.content for delta in deltas)
    pieces = [call.function for delta in deltas for call in delta.tool_calls or ()]
    assert pieces[0].name == "plan"
    jsonschema.validate(json.loads("".join(piece.arguments for piece in pieces)), TRIP)


@pytest.mark.slow_cases("gemma")
@pytest.mark.parametrize("name", ["gemma", "harmony"])
def test_unparsed_text_keeps_the_tags_that_set_reasoning_apart(tmp_path, name):
    template, tags, _ = MODELS[name]
    tiny.write_checkpoint(tmp_path)
    tiny.write_tokenizer(tmp_path, specials=tags, chat_template=template)
    llm = LLM(tmp_path, max_num_seqs=1, max_num_batched_tokens=64)
    tag = "<channel|>" if name == "gemma" else "<|message|>"
    bias = {llm._engine.requests.tokenizer.token_id(tag): 100}
    params = SamplingParams(temperature=0, max_tokens=1, logit_bias=bias)
    assert llm.chat([{"role": "user", "content": "Q"}], params)[0].outputs[0].text == tag
