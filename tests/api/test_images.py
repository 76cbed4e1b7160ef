"""Pictures through each protocol, over a real socket."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.images import decoding
from tests import vision
from tests.api.conftest import in_thread, send

NAME = "idefics3"
URL = vision.data_url(vision.picture(30, 50))
SOURCE = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
QUESTION = {"type": "text", "text": "What is this?"}
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = vision.write_checkpoint(tmp_path_factory.mktemp(NAME), NAME)
    return LLM(folder, max_num_seqs=1, max_num_batched_tokens=16, limit_mm_per_prompt={"image": 3})


@pytest.fixture(scope="module")
def server(seeing):
    with in_thread(seeing) as running:
        yield running


@pytest.fixture
def encoded(seeing, monkeypatch):
    """The keys of the tiles that the tower encodes."""
    runner, keys = seeing._engine.runner, []
    encode = runner._encode_tile
    monkeypatch.setattr(runner, "_encode_tile", lambda *own: (keys.append(own[0]), encode(*own)))
    return keys


def image(url=URL):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def chat(server, *parts, earlier=(), **options):
    messages = [*earlier, {"role": "user", "content": list(parts)}]
    options = GREEDY | {"max_tokens": vision.NEW_TOKENS} | options
    return server.client.chat.completions.create(messages=messages, **options)


def test_each_protocol_gives_the_reply_of_transformers(server):
    expected = vision.recorded(NAME)["replies"][0]
    pieces = server.engine.requests.tokenizer.pieces()
    text = b"".join(pieces[token] for token in expected["tokens"]).decode(errors="replace")
    reply = chat(server, image(), QUESTION)
    assert reply.choices[0].message.content == text
    assert reply.usage.prompt_tokens == len(expected["prompt"])

    parts = [{"type": "input_image", "image_url": URL}, QUESTION | {"type": "input_text"}]
    items = [{"role": "user", "content": parts}]
    response = server.client.responses.create(input=items, max_output_tokens=12, **GREEDY)
    assert response.output_text == text

    turns = [{"role": "user", "content": [{"type": "image", "source": SOURCE}, QUESTION]}]
    settings = {"model": "tiny", "extra_body": {"ignore_eos": True, "temperature": 0}}
    message = server.anthropic.messages.create(messages=turns, max_tokens=12, **settings)
    assert message.content[0].text == text
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=turns)
    assert counted.input_tokens == len(expected["prompt"])
    assert server.client.models.list().data[0].input_modalities == ["text", "image"]


def test_a_follow_up_encodes_nothing_and_another_picture_shares_no_block(server, encoded):
    first, other = (image(vision.data_url(vision.picture(20, 50, seed))) for seed in (5, 6))
    reply, count = chat(server, first, QUESTION), len(encoded)
    assert count == len(set(encoded)) == 7
    earlier = [
        {"role": "user", "content": [first, QUESTION]},
        {"role": "assistant", "content": "A"},
    ]
    follow_up = chat(server, QUESTION, earlier=earlier)
    assert follow_up.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens - 32
    chat(server, QUESTION, first)  # at another place
    assert len(encoded) == count
    assert chat(server, other, QUESTION).usage.prompt_tokens_details.cached_tokens == 0
    assert len(encoded) == 2 * count
    chat(server, first, QUESTION, extra_body={"cache_salt": "another tenant"})
    assert len(encoded) == 3 * count


def test_a_tools_picture_follows_its_result(server, prompts):
    picture = {"type": "image", "source": SOURCE}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [picture]}
    turns = [
        {"role": "user", "content": "Look."},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [result]},
    ]
    server.anthropic.messages.create(model="tiny", messages=turns, max_tokens=1)
    assert (
        "[image]\n</tool_response>\n\n<fake_token_around_image><row_1_col_1><image>" in prompts[0]
    )


def test_text_that_spells_an_image_token_stays_text(server):
    expected = vision.recorded(NAME)["replies"][0]["prompt"].count(vision.FIRST)
    messages = [{"role": "user", "content": [{"type": "text", "text": "<image>"}, image()]}]
    tokens = json.loads(send(server, "/tokenize", {"messages": messages})[1])["tokens"]
    assert tokens.count(vision.FIRST) == expected


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([image(URL[:200])], "an image is broken"),
        ([image("data:image/png;base64,AAAA")], "an image is broken"),
        ([image("file:///no/such.png")], "--allowed-local-media-path"),
        ([{"type": "image_url", "image_url": {"url": 5}}], "must be a URL"),
        ([{"type": "image_url"}], "no URL or data"),
        ([{"type": "input_audio"}, image()], "list of text parts"),
        ([image()] * 4, "--limit-mm-per-prompt allows 3"),
        ([image(vision.data_url(vision.picture(9, 9)))] * 3, "maximum context length"),
    ],
)
def test_a_bad_picture_is_a_400(server, parts, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(server, *parts, stream=True)


def test_old_pictures_that_cannot_be_read_give_way_and_the_latest_stay(server, prompts):
    old = [image(), image("data:;base64,AAAA"), image("http://127.0.0.1/a.png")]
    chat(server, image(), earlier=[{"role": "user", "content": old}], max_tokens=1)
    assert prompts[0].count("[an image that cannot be shown]") == 3  # the first is over the limit
    chat(server, image(), earlier=[{"role": "user", "content": old[:2]}], max_tokens=1)
    assert prompts[1].count("[an image that cannot be shown]") == 1


def test_the_server_does_not_fetch_by_default(server):
    with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
        chat(server, image(f"{server.url}/health"))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_other_requests_go_on_while_a_picture_is_decoded(server, monkeypatch, path):
    began, may_end, decode = threading.Event(), threading.Event(), decoding.decode

    def held(picture):
        began.set()
        assert may_end.wait(60)
        return decode(picture)

    monkeypatch.setattr(decoding, "decode", held)
    new = image(vision.data_url(vision.picture(5, 30, len(path))))
    body = {"messages": [{"role": "user", "content": [new]}], "max_tokens": 1}
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(send, server, path, body)
        assert began.wait(60)
        assert chat(server, QUESTION).usage.completion_tokens == vision.NEW_TOKENS
        may_end.set()
        assert waiting.result()[0].status == 200


def test_a_raw_prompt_takes_pictures_as_in_vllm(seeing):
    factory, expected = seeing._engine.requests, vision.recorded(NAME)["replies"][0]["prompt"]
    text, picture = "<s>[user]\n<image>What is this?</s>[assistant]", vision.picture(30, 50)
    prompt = {"prompt": text, "multi_modal_data": {"image": picture}}
    assert factory.create(prompt, SamplingParams()).prompt == expected
    with pytest.raises(JaxllmError, match="has 2 images, and <image> 1 times"):
        factory.create(prompt | {"multi_modal_data": {"image": [picture] * 2}}, SamplingParams())
