"""Several choices, logprobs and echo, as clients and evaluation harnesses read them."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from jaxllm import SamplingParams
from tests import tiny
from tests.api.conftest import send

HELLO = [{"role": "user", "content": "Hello"}]


def complete(server, **body):
    """The choices, which must be the same when they are streamed."""
    response, data = send(server, "/v1/completions", body)
    assert response.status == 200, data
    whole, joined = json.loads(data)["choices"], {}
    for event in send(server, "/v1/completions", body | {"stream": True})[1].split(b"\n\n")[:-2]:
        (piece,) = json.loads(event.removeprefix(b"data: "))["choices"]
        choice = joined.setdefault(piece["index"], piece)
        if choice is not piece:
            assert choice["finish_reason"] is None
            logprobs = piece["logprobs"] and {
                key: values + piece["logprobs"][key] for key, values in choice["logprobs"].items()
            }
            choice |= piece | {"text": choice["text"] + piece["text"], "logprobs": logprobs}
    assert [joined[index] for index in range(len(whole))] == whole
    return whole


@pytest.mark.parametrize(
    "settings",
    [
        {"n": 2, "presence_penalty": 1, "frequency_penalty": -1.5, "repeat_last_n": 3},
        {"n": 2, "best_of": 5, "min_p": 0.2, "repetition_penalty": 2, "logit_bias": {1: 5}},
        {"n": 3, "use_beam_search": True, "length_penalty": 0.5, "early_stopping": "never"},
        {"min_tokens": 4, "logit_bias": {0: 9}, "stop_token_ids": [0], "echo": True}
        | {"skip_special_tokens": False, "include_stop_str_in_output": True},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_settings_mean_what_they_do_in_python(server, llm, settings):
    prompts = [[5, 6, 7], [8]]
    results = llm.generate(prompts, SamplingParams(seed=1, **settings))
    expected = [(o.text, o.finish_reason, o.stop_reason) for r in results for o in r.outputs]
    choices = complete(server, prompt=prompts, seed=1, **settings)
    assert [(c["text"], c["finish_reason"], c["stop_reason"]) for c in choices] == expected


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_has_an_entry_for_every_token_even_a_last_one_that_stops(server, llm, max_tokens):
    greedy = llm.generate(tiny.TOKENS[:30], SamplingParams(temperature=0))[0].outputs[0]
    prompt = tiny.TOKENS[:30] + greedy.token_ids
    options = {"echo": True, "logprobs": 1, "temperature": 0, "logit_bias": {"1": 100}}
    for choice in complete(server, prompt=[prompt] * 2, max_tokens=max_tokens, n=2, **options):
        logprobs = choice["logprobs"]
        assert {len(values) for values in logprobs.values()} == {46 + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert sum(logprobs["token_logprobs"][30:46]) == greedy.cumulative_logprob
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:46]]
        assert best[29:] == logprobs["token_logprobs"][30:46], "harnesses compare these exactly"
        assert best[:29] != logprobs["token_logprobs"][1:30]


def test_offsets_point_at_the_tokens_in_the_text(server):
    options = {"echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {"66": 100}}
    (choice,) = complete(server, prompt="é the</s>x", **options)
    assert choice["text"] == "é the</s>xaa"
    tokens = ["<s>", "bytes:\\xc3", "bytes:\\xa9", " the", "</s>", "x", "a", "a"]
    assert choice["logprobs"]["tokens"] == tokens
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 5, 9, 10, 11]
    assert [list(top) for top in choice["logprobs"]["top_logprobs"][1:]] == [
        [t] for t in tokens[1:]
    ]


def test_prompt_logprobs_come_by_id(server, llm):
    (expected,) = llm.generate([5, 6, 7], SamplingParams(prompt_logprobs=2))
    (choice,) = complete(server, prompt=[5, 6, 7], prompt_logprobs=2, seed=0)
    assert choice["prompt_logprobs"] == [
        entries and {str(token): vars(entry) for token, entry in entries.items()}
        for entries in expected.prompt_logprobs
    ]


def test_a_reply_that_would_repeat_a_prompts_logprobs_too_often_is_refused(server):
    body = {"prompt": [7] * 500, "n": 128, "prompt_logprobs": 20, "stream": True}
    response, data = send(server, "/v1/completions", body)
    assert response.status == 400
    assert "could hold 1,344,000 logprobs" in json.loads(data)["error"]["message"]


@pytest.mark.parametrize(("asked", "made"), [({}, 21), ({"max_tokens": 2}, 2)])
def test_a_completions_length_comes_from_the_request_and_then_from_the_checkpoint(
    server, monkeypatch, asked, made
):
    monkeypatch.setitem(server.engine.requests.defaults, "max_tokens", 21)
    _, data = send(server, "/v1/completions", {"prompt": ["a"] * 20, "ignore_eos": True} | asked)
    assert json.loads(data)["usage"]["completion_tokens"] == 20 * made


def test_a_chats_logprobs_hold_the_bytes_of_its_text(server):
    options = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 0, "max_tokens": 30}
    options |= {"logprobs": True, "top_logprobs": 3, "logit_bias": {"0": -100, "1": -100}}
    create = server.client.chat.completions.create
    whole = ChatCompletion.model_validate(create(**options).to_dict())
    chunks = [
        ChatCompletionChunk.model_validate(c.to_dict()) for c in create(stream=True, **options)
    ]
    assert whole.usage.completion_tokens == 60
    for choice in whole.choices:
        entries = choice.logprobs.content
        data = b"".join(bytes(entry.bytes) for entry in entries)
        assert data.decode(errors="replace") == choice.message.content
        assert all(len(entry.top_logprobs) == 3 for entry in entries)
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert [piece.logprobs.content[0] for piece in own] == entries
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * 29
