import json
from pathlib import Path

import pytest

from jaxllm import SamplingParams
from jaxllm.checkpoint.tokenizer import ArrayTokenizer
from jaxllm.errors import JaxllmError, RequestError
from jaxllm.request.factory import RequestFactory
from jaxllm.text.chat.template import Chat
from jaxllm.text.tokenizer import Tokenizer
from tests import tiny
from tests.fixtures import cases

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def render(tmp_path):
    def run(messages=HELLO, override=None, **config):
        tiny.write_tokenizer(tmp_path, **config)
        return Tokenizer(tmp_path, override).chat_template.render(Chat(messages))[0]

    return run


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_ids_equal_transformers_with_one_start_token(tmp_path, style):
    tiny.write_tokenizer(tmp_path, style)
    tokenizer, expected = Tokenizer(tmp_path), cases.recorded("tiny")[style]
    assert [tokenizer.encode(text) for text in cases.TEXTS] == expected["texts"]
    requests = RequestFactory(tokenizer, 300, 512, frozenset(), {})
    assert requests.encode_chat(Chat(cases.CHATS[3]))[0] == expected["chat"]


def test_truncation_and_padding_saved_in_the_file_are_off(tmp_path):
    saved = {
        "truncation": {"max_length": 4, "stride": 0, "strategy": "LongestFirst"},
        "padding": {"strategy": {"Fixed": 99}, "pad_id": 1, "pad_type_id": 0, "pad_token": "</s>"},
    }
    saved = {name: fields | {"direction": "Right"} for name, fields in saved.items()}
    tiny.write_json(tmp_path / "tokenizer.json", tiny.tokenizer_json() | saved)
    assert len(Tokenizer(tmp_path).encode("0123456789")) == 11


def test_templates_render_like_transformers(render):
    rendered = render(cases.DIALECT_CHAT, chat_template=cases.DIALECT)
    assert rendered == cases.recorded("tiny")["dialect"]


def test_the_template_is_taken_from_the_first_place_that_has_one(render, tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        render(chat_template=None)
    text = "{{ messages[0].content }}"
    listed = [{"name": name, "template": text + name} for name in ("tool_use", "default")]
    assert render(chat_template=listed) == "Hellodefault"
    tiny.write_json(tmp_path / "chat_template.json", {"chat_template": text + "json"})
    assert render() == "Hellojson"
    (tmp_path / "chat_template.jinja").write_text(text + "jinja")
    assert render() == "Hellojinja"
    (tmp_path / "mine").write_bytes(f"{text}my\r\nown\r\n".encode("utf-8-sig"))
    assert render(override=tmp_path / "mine") == "Hellomy\nown"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]"),
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
            "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
        ("vicuna", "<s>S USER: U ASSISTANT: A</s>USER: V ASSISTANT:"),
        (
            "alpaca",
            "<s>S\n\n### Instruction:\nU\n\n### Response:\nA\n\n"
            "### Instruction:\nV\n\n### Response:\n",
        ),
        ("plain", "<s>System: S\nUser: U\nAssistant: A\nUser: V\nAssistant:"),
    ],
)
def test_built_in_templates(render, name, expected):
    chat = cases.turns(*"SUAV", first="system")
    assert render(chat, Path(name)) == expected
    assert render(chat, Path(name), bos_token=None) == expected.replace("<s>", "")


def test_a_built_in_template_ends_the_turn_and_an_unknown_one_lists_them(tmp_path):
    tiny.write_tokenizer(tmp_path)
    requests = RequestFactory(Tokenizer(tmp_path, Path("vicuna")), 300, 512, frozenset(), {})
    assert requests.for_chat(SamplingParams(stop="x")).stops == ("x", "USER:")
    marked = json.dumps(tiny.tokenizer_json()).replace("</s>", "<|im_end|>")
    (tmp_path / "tokenizer.json").write_text(marked)
    requests = RequestFactory(Tokenizer(tmp_path, Path("chatml")), 300, 512, frozenset(), {})
    assert requests.for_chat(SamplingParams()).stop_token_ids == [1]
    with pytest.raises(JaxllmError, match="llama2 is neither a file nor one of llama-2, chatml"):
        Tokenizer(tmp_path, Path("llama2"))


def test_special_tokens_may_be_objects_or_null(render):
    assert render(bos_token=None, eos_token={"content": "</s>"}) == "[user] Hello</s>[assistant]"


def test_text_parts_and_the_developer_role_reach_the_template_as_it_expects(render):
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    assert render(messages) == "<s>[system] a\nb</s>[assistant] </s>[assistant]"


def test_a_role_that_the_template_would_skip_is_refused(render):
    template = (
        "{% for m in messages if m.role in ['user', 'ipython'] %}"
        "{{ m.content }}{{ m | length }}{% endfor %}"
    )
    message = {"role": "ipython", "content": "a", "tool_calls": [], "refusal": None}
    assert render([message], chat_template=template) == "a2"
    with pytest.raises(RequestError, match=r"messages\[0\].role is 'User'"):
        render([message | {"role": "User"}], chat_template=template)


def test_a_template_cannot_reach_python(render):
    with pytest.raises(RequestError, match="unsafe"):
        render(chat_template="{{ messages.__class__.__mro__ }}")


def test_a_broken_template_is_reported_at_load_with_its_line(render):
    with pytest.raises(JaxllmError, match="invalid at line 2"):
        render(chat_template="fine\n{% if %}")


def test_a_batch_opens_the_assistants_turn_only_if_the_chat_does_not_end_with_one(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tokenizer = ArrayTokenizer(tmp_path)
    ids, lengths = tokenizer.batch([HELLO, [*HELLO, {"role": "assistant", "content": "Hi"}]])
    texts = [tokenizer.decode_all(row[:n].tolist()) for row, n in zip(ids, lengths, strict=True)]
    assert texts == ["<s>[user] Hello</s>[assistant]", "<s>[user] Hello</s>[assistant] Hi</s>"]


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_a_long_text_comes_back_as_it_went_in(tmp_path, style):
    tiny.write_tokenizer(tmp_path, style)
    tokenizer, text = Tokenizer(tmp_path), "Hello the 日本</s>" * 6000
    assert tokenizer.decode_all(tokenizer.encode(text, add_special_tokens=False)) == text
