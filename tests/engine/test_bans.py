"""Banned tokens and n-grams, stops that are special tokens, and a checkpoint's defaults."""

import logging

import numpy as np
import pytest

import jaxllm
from jaxllm import LLM, JaxllmError, SamplingParams, StructuredOutputsParams
from tests import tiny

PROMPT = [5, 6, 7, 5, 6]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SIZES = {"max_num_seqs": 16, "max_num_batched_tokens": 64, "swap_space": 0.01}


def tokens(llm, **settings):
    return llm.generate(PROMPT, SamplingParams(**GREEDY | settings))[0].outputs[0].token_ids


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "more", [{}, {"n": 3, "temperature": 1}, {"use_beam_search": True, "n": 2}]
)
def test_no_ngram_occurs_twice(llm, size, more):
    biased = {"logit_bias": {5: 30, 6: 30, 7: 30}, "no_repeat_ngram_size": size}
    for output in llm.generate(PROMPT, SamplingParams(**GREEDY | biased | more))[0].outputs:
        whole = PROMPT + output.token_ids
        grams = [tuple(whole[end - size : end]) for end in range(size, len(whole) + 1)]
        for index in range(len(PROMPT) - size + 1, len(grams)):
            assert grams[index] not in grams[:index]


def test_a_ban_gives_the_next_best_token_and_changes_nothing_before_it(llm):
    (free,) = llm.generate(PROMPT, SamplingParams(**GREEDY, logprobs=2))[0].outputs
    a, b = free.token_ids[:2]
    second = [list(entries)[1] for entries in free.logprobs]
    assert tokens(llm, suppress_tokens=[a])[0] == second[0]
    assert tokens(llm, bad_words_ids=[[PROMPT[-1], a]])[0] == second[0]
    assert tokens(llm, bad_words_ids=[[a, b]])[:2] == [a, second[1]]
    assert tokens(llm, bad_words_ids=[[299, a]]) == free.token_ids
    assert set(tokens(llm, suppress_tokens=range(299))) == {299}
    with pytest.raises(JaxllmError, match="bad_words_ids has token id 300"):
        tokens(llm, bad_words_ids=[[1, 300]])


def test_a_ban_gives_way_to_a_grammar_only_where_nothing_else_is_allowed(llm):
    (prompt,) = llm.generate("ax", SamplingParams(max_tokens=1))
    wanted = StructuredOutputsParams(regex="a[xy]{5}")
    params = SamplingParams(structured_outputs=wanted, suppress_tokens=prompt.prompt_token_ids[1:])
    assert llm.generate(PROMPT, params)[0].outputs[0].text == "ayyyyy"


@pytest.mark.parametrize(("stop", "count"), [("<s>", 1), ("<s", 1), ("<s><s>", 2), ("s", 12)])
def test_a_stop_string_may_spell_a_special_token(llm, stop, count):
    (output,) = llm.generate(PROMPT, SamplingParams(**GREEDY, stop=stop, logit_bias={0: 99}))[
        0
    ].outputs
    assert (output.text, len(output.token_ids)) == ("", count)


def test_a_checkpoints_defaults_apply_but_not_to_the_callers_own_parameters(llm, tmp_path, caplog):
    free = tokens(llm)
    ours = {"suppress_tokens": free[:1], "bad_words_ids": [[9, 9]], "no_repeat_ngram_size": 2}
    theirs = {"do_sample": False, "temperature": 9, "top_k": 3, "num_beams": 4}
    theirs |= {"stop_strings": ["<s>"], "min_new_tokens": 5}
    tiny.write_json(tiny.write_checkpoint(tmp_path) / "generation_config.json", ours | theirs)
    caplog.set_level(logging.INFO)
    served = LLM(tmp_path, **SIZES)
    assert "Not applied from generation_config.json: num_beams" in caplog.text
    assert tokens(served, temperature=None) == tokens(llm, **ours) != free
    assert tokens(served, logit_bias={0: 99}, no_repeat_ngram_size=0) == [0] * 6
    assert len(tokens(served, max_tokens=2)) == 2

    own = LLM(*jaxllm.load(tmp_path), **SIZES)
    drawn = own.generate(PROMPT, SamplingParams(n=64, max_tokens=1, seed=0))[0].outputs
    assert len(np.unique([output.token_ids for output in drawn])) > 20
    assert tokens(own) == free


def test_a_template_that_loses_the_text_is_refused_at_the_start(checkpoint, tmp_path):
    (tmp_path / "mine.jinja").write_text("User: {{ prompt }}")
    with pytest.raises(JaxllmError, match="does not show a message's text"):
        LLM(checkpoint, chat_template=tmp_path / "mine.jinja")


def test_python_takes_a_prefill_and_half_an_emoji_as_a_request_does(llm):
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "ab"}]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["abcd"]))
    assert llm.chat(chat, params, continue_final_message=True)[0].outputs[0].text == "cd"
    assert llm.generate("half \ud83d", params)[0].outputs[0].text == "abcd"
