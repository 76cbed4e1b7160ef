"""The settings beside tokenizer.json change its tokens and rules as they do in transformers."""

import pytest

from jaxllm import JaxllmError
from jaxllm.text.tokenizer import Tokenizer
from tests import tiny

SIZE = len(tiny.tokenizer_json()["model"]["vocab"])
LISTED = {str(SIZE + 1): {"content": "<end>"}, str(SIZE): {"content": "<tool>", "special": False}}


def encode(folder, text):
    return Tokenizer(folder).encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": LISTED, "eos_token": "<end>"}, {}),
        ({"eos_token": "<end>"}, {"added_tokens.json": {"<end>": SIZE + 1, "<tool>": SIZE}}),
    ],
)
def test_tokens_that_only_the_settings_list_are_added(tmp_path, settings, files):
    tiny.write_tokenizer(tmp_path, **settings)
    for name, content in files.items():
        tiny.write_json(tmp_path / name, content)
    assert encode(tmp_path, "<tool><end></s>") == [SIZE, SIZE + 1, 1]
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.eos_id == SIZE + 1
    assert [tokenizer.pieces()[SIZE], tokenizer.pieces()[SIZE + 1]] == [b"<tool>", b""]


def test_special_tokens_that_are_only_named_take_the_next_ids(tmp_path):
    tiny.write_tokenizer(tmp_path, additional_special_tokens=["<extra>"])
    tiny.write_json(tmp_path / "special_tokens_map.json", {"pad_token": {"content": "<pad>"}})
    assert encode(tmp_path, "<extra><pad>") == [SIZE + 1, SIZE]


@pytest.mark.parametrize(
    ("family", "settings", "first", "later"),
    [
        ("llama", {"legacy": False}, "▁the", "t"),
        ("llama", {"legacy": True}, "▁the", "▁the"),
        ("llama", {"add_prefix_space": False}, "t", "t"),
        ("mistral", {"legacy": False}, "▁the", "▁the"),  # whose tokenizer.json stands
    ],
)
def test_llamas_settings_say_where_a_word_starts(tmp_path, family, settings, first, later):
    tiny.write_tokenizer(tmp_path, tokenizer_class="LlamaTokenizer", **settings)
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    legacy = tiny.tokenizer_json("sentencepiece") | {"pre_tokenizer": None, "normalizer": steps}
    tiny.write_json(tmp_path / "tokenizer.json", legacy)
    tiny.write_json(tmp_path / "config.json", {"model_type": family})
    ids = legacy["model"]["vocab"]
    assert encode(tmp_path, "the")[0] == ids[first]
    assert encode(tmp_path, "<s>the")[:2] == [0, ids[later]]


def test_gpt2s_settings_may_add_a_space(tmp_path):
    tiny.write_tokenizer(tmp_path, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    assert encode(tmp_path, "the") == [tiny.tokenizer_json()["model"]["vocab"]["Ġthe"]]


def test_a_malformed_list_of_tokens_is_named(tmp_path):
    tiny.write_tokenizer(tmp_path, added_tokens_decoder=["<end>"])
    with pytest.raises(JaxllmError, match=r"tokenizer_config\.json.*malformed"):
        Tokenizer(tmp_path)
