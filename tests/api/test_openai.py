"""The official client, and raw HTTP where the client would hide a fault."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from jaxllm import SamplingParams
from tests import tiny
from tests.api.conftest import send

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


def greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


def test_models_and_health(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 512)
    assert send(server, "/health", method="GET")[0].status == 200


def test_a_chat_equals_the_engines_answer(server, llm):
    (expected,) = llm.chat(HELLO, greedy(20))
    reply = server.client.chat.completions.create(
        messages=HELLO, max_tokens=99, max_completion_tokens=20, **GREEDY
    )
    ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.outputs[0].text, "length")
    prompt = len(expected.prompt_token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt, prompt + 20)


def test_generate_gives_one_greedy_answer(server, llm):
    (expected,) = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=256))
    _, data = send(server, "/generate", {"prompt": "Hello"})
    assert json.loads(data) == {"answer": expected.outputs[0].text}
    for wrong in ({"n": 2}, {"stream": True}, {"logprobs": 0}, {"prompt": ["a"]}):
        response, data = send(server, "/generate", {"prompt": "Hello"} | wrong)
        assert response.status == 400
        assert next(iter(wrong)) in json.loads(data)["error"]["message"]


def test_streamed_text_equals_whole_text_at_every_length(server):
    create = server.client.chat.completions.create
    for length in range(1, 20):
        whole = create(messages=HELLO, max_tokens=length, **GREEDY)
        chunks = list(create(messages=HELLO, max_tokens=length, stream=True, **GREEDY))
        choices = [ChatCompletionChunk.model_validate(c.to_dict()).choices[0] for c in chunks]
        assert "".join(c.delta.content for c in choices) == whole.choices[0].message.content
        assert [c.finish_reason for c in choices] == [None] * length + ["length"]
        assert [c.delta.role for c in choices] == ["assistant"] + [None] * length
        assert len({(chunk.id, chunk.created, chunk.usage) for chunk in chunks}) == 1


def test_a_streamed_completions_last_chunk_passes_strict_validation(server):
    options = {"max_tokens": 1, "logprobs": 1, "stream_options": {"include_usage": True}}
    last, usage = server.client.completions.create(prompt="a", stream=True, **options, **GREEDY)
    assert (last.choices[0].finish_reason, usage.usage.total_tokens) == ("length", 3)


def test_the_page_loads_nothing_from_elsewhere(server):
    response, html = send(server, "/", method="GET")
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert b"<title>jaxllm" in html
    assert b"://" not in html


def test_the_stream_on_the_wire(server):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, **options}
    response, data = send(server, "/v1/completions", body)
    assert response.status == 200
    assert response.headers["Content-Type"].startswith("text/event-stream")
    *events, done, rest = data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    *tokens, usage = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert [chunk["choices"][0]["finish_reason"] for chunk in tokens] == [None, None, "length"]
    assert (usage["choices"], usage["usage"]["total_tokens"]) == ([], 5)


@pytest.mark.parametrize("prompt", ["the", [5, 6, 7], ["the", "hello"], [[5, 6, 7], [8]]])
def test_completions_take_text_ids_or_lists_of_them(server, llm, prompt):
    expected = llm.generate(prompt, greedy(16))
    reply = Completion.model_validate(
        server.client.completions.create(prompt=prompt, **GREEDY).to_dict()
    )
    texts = [result.outputs[0].text for result in expected]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in expected)


def test_the_start_token_can_be_left_out(server):
    for wanted, count in ((None, 2), (False, 1)):
        _, data = send(server, "/v1/completions", {"prompt": "a", "add_special_tokens": wanted})
        assert json.loads(data)["usage"]["prompt_tokens"] == count


def test_a_stop_string_over_several_tokens_ends_the_text(server, llm):
    text = llm.generate("the", greedy(60))[0].outputs[0].text
    stop = text[20:24]
    options = {"prompt": "the", "max_tokens": 60, "stop": stop, **GREEDY}
    (whole,) = server.client.completions.create(**options).choices
    pieces = [c.choices[0] for c in server.lenient.completions.create(stream=True, **options)]
    assert whole.text == "".join(piece.text for piece in pieces) == text[: text.index(stop)]
    assert whole.finish_reason == pieces[-1].finish_reason == "stop"


def test_nulls_and_harmless_fields_are_accepted(server):
    nulls = "model temperature max_tokens stop seed n logprobs tools stream stream_options"
    body = dict.fromkeys(nulls.split()) | {"user": "u", "store": False, "frequency_penalty": 0.0}
    response, data = send(
        server, "/v1/chat/completions", body | {"messages": HELLO, "ignore_eos": True}
    )
    assert response.status == 200
    assert json.loads(data)["usage"]["total_tokens"] == 512, "a chat may fill the context"


def test_concurrent_requests_get_their_solo_answers_among_bad_ones(server, llm):
    def ask(seed):
        prompt = tiny.TOKENS[: 5 + 7 * seed]
        assert send(server, "/v1/completions", {"prompt": [*prompt, 999]})[0].status == 400
        return server.client.completions.create(model="tiny", prompt=prompt, seed=seed, top_p=0.9)

    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, range(24)))
    for seed, reply in enumerate(replies):
        (solo,) = llm.generate(tiny.TOKENS[: 5 + 7 * seed], SamplingParams(seed=seed, top_p=0.9))
        assert reply.choices[0].text == solo.outputs[0].text
    assert any(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "count"), [(511, "has 512"), (100_000, "at least 25000")])
def test_an_over_long_prompt_is_refused_in_words_that_clients_know(server, stream, length, count):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.completions.create(model="tiny", prompt="a" * length, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert f"{count} tokens" in caught.value.message
    assert "this model's maximum context length is 512" in caught.value.message


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", b'{"prompt": "a"', 400, "not valid JSON"),
        ("completions", b"", 400, "not valid JSON"),
        ("completions", b'{"prompt": "\xff"}', 400, "not valid JSON"),
        ("completions", b"[" * 100_000, 400, "more than 128 levels"),
        ("completions", b"[]", 400, "Expected `object`"),
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": []}, 400, "empty"),
        ("completions", {"prompt": [1, "a"]}, 400, "token ids"),
        ("completions", {"prompt": [-1]}, 400, "token id -1"),
        ("completions", {"prompt": ["a"] * 1025}, 400, "limit is 1,024"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "temperature is -1"),
        ("completions", {"prompt": "a", "top_p": "high"}, 400, "top_p"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens is 0"),
        ("completions", {"prompt": "a", "seed": 2**70}, 400, "seed"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ("completions", {"prompt": "a", "n": 129}, 400, "n is 129"),
        ("completions", {"prompt": "a", "n": 0}, 400, "n is 0"),
        ("completions", {"prompt": "a", "n": 3, "best_of": 2}, 400, "best_of is 2"),
        ("completions", {"prompt": ["a"] * 99, "n": 99}, 400, "9,801 sequences"),
        ("completions", {"prompt": "a", "use_beam_search": True, "n": 33}, 400, "1 to 32"),
        ("completions", {"prompt": "a", "early_stopping": "soon"}, 400, "early_stopping"),
        ("completions", {"prompt": "a", "logit_bias": {"300": 1}}, 400, "token id 300"),
        ("completions", {"prompt": "a", "logit_bias": {"cat": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "a", "stop_token_ids": [-1]}, 400, "token id -1"),
        ("completions", {"prompt": "a", "min_tokens": 9, "max_tokens": 8}, 400, "min_tokens is 9"),
        ("completions", {"prompt": "a", "repetition_penalty": 0}, 400, "above 0"),
        ("completions", {"prompt": "a", "presence_penalty": 3}, 400, "from -2 to 2"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        ("chat/completions", {"messages": HELLO, "echo": True}, 400, "echo is not supported"),
        ("completions", {"prompt": "a", "logprobs": 21}, 400, "logprobs is 21"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "use 'tiny'"),
        ("chat/completions", {"messages": []}, 400, "messages is empty"),
        ("chat/completions", {"messages": [{"content": "a"}]}, 400, "role"),
        ("chat/completions", {"messages": [{"role": "robot"}]}, 400, "role is 'robot'"),
        ("chat/completions", {"messages": IMAGE}, 400, "only text"),
        ("embeddings", {"input": "a"}, 400, "needs an embedding model"),
        ("moderations", {}, 404, "Not Found"),
        ("models", {}, 405, "Not Allowed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_openais_error_shape(server, path, body, status, message):
    response, data = send(server, f"/v1/{path}", body)
    error = json.loads(data)["error"]
    assert (response.status, error["type"]) == (status, "invalid_request_error")
    assert error.keys() == {"message", "type", "param", "code"}
    assert message in error["message"]


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(2**30)})
    response = connection.getresponse()
    assert response.status == 413
    assert "16 MiB" in json.loads(response.read())["error"]["message"]
