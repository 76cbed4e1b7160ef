"""A GGUF file's tokenizer gives the ids of the one that it was made from."""

import base64
import json
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
from gguf import TokenType

from jaxllm.checkpoint.gguf.source import GgufSource
from jaxllm.checkpoint.gguf.vocabulary import Vocabulary
from jaxllm.checkpoint.source import FolderSource
from jaxllm.text.tokenizer import Tokenizer
from tests import families, gguf_files, tiny
from tests.fixtures import cases

TEXTS = [
    *cases.TEXTS,
    cases.PROSE,
    Path(__file__).read_text(),
    "Größere Straßen, l'été à Paris… Tiếng Việt có dấu. Съешь ещё этих мягких булок.",
    "今日はいい天気ですね。ｶﾀｶﾅ 我们学习了\uff13年。 안녕하세요",
    "مرحبا بالعالم ١٢٣ नमस्ते दुनिया สวัสดีชาวโลก",
    "e\u0301 ﬁ ½ ™\u00a0\u3000👩‍👩‍👧 I'LL 1234567.89\r\n\t\t<|endoftext|> <extra_id_3> a ",
]


def translated(folder, keys, config=tiny.BASE):
    """The tokenizer of a file with these tokenizer.ggml keys, beside that config."""
    tiny.write_json(folder / "config.json", config)
    gguf_files.write(folder / "m.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {})
    return Tokenizer(GgufSource.open("m.gguf", FolderSource("", folder), "m.gguf").folder)


def converted(original, spare_rows=0):
    """What llama.cpp's converter keeps of a tokenizer.json's tokens."""
    model = original["model"]
    if model["type"] == "Unigram":
        tokens, scores = map(list, zip(*model["vocab"], strict=True))
        keys = {"scores": scores + [-1e4] * spare_rows}
    else:
        ids = model["vocab"] | {added["content"]: added["id"] for added in original["added_tokens"]}
        tokens = sorted(ids, key=ids.get)
        keys = {"merges": [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]}
    types = [TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL for token in tokens]
    for added in original["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    tokens += [f"[PAD{len(tokens) + index}]" for index in range(spare_rows)]
    types += [TokenType.UNUSED] * spare_rows
    return keys | {"tokens": tokens, "token_type": list(map(int, types))}


def spelling(tokenizer, text):
    return " ".join(map(tokenizer.entry, tokenizer.encode(text)))


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_ids_equal_transformers(tmp_path, style):
    keys = converted(tiny.tokenizer_json(style), spare_rows=3) | {"bos_token_id": 0}
    if style == "byte-level":
        keys |= {"model": "gpt2", "pre": "gpt-2", "add_bos_token": True}
    else:
        scores = [-float(index) for index in range(len(keys["tokens"]))]
        keys |= {"model": "llama", "merges": None, "scores": scores}
        keys["metaspace.prepend_scheme"] = "first"
    tokenizer = translated(tmp_path, keys)
    assert list(map(tokenizer.encode, cases.TEXTS)) == cases.recorded("tiny")[style]["texts"]
    assert tokenizer.decode_all(tokenizer.encode(TEXTS[2], add_special_tokens=False)) == TEXTS[2]
    assert tokenizer.pieces(skip_special_tokens=False)[len(keys["tokens"]) - 1] == b""


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 aB . Ċ x y z . e Ì ģ"),
        ("olmo", "1234 aB . Ċ x y z . Ã ©"),
        ("smollm", "1 2 3 4 aB . Ċ x y z . e Ì ģ"),
        ("dbrx", "123 4 aB .Ċ x y z . e Ì ģ"),
        ("llama-bpe", "<s> 123 4 aB .Ċ xyz . e Ì ģ"),
        ("qwen2", "1 2 3 4 aB .Ċ x y z . Ã ©"),
        ("tekken", "<s> 1 2 3 4 a B .Ċ xyz . e Ì ģ"),
        ("qwen35", "1 2 3 4 aB .Ċ x y z . Ã ©"),
        ("glm4", "123 4 aB .Ċ xyz . e Ì ģ"),
        ("gpt-4o", "123 4 a B .Ċ xyz . e Ì ģ"),
        ("kimi-k2", "123 4 a B .Ċ xyz . e Ì ģ"),
        ("deepseek-v3", "123 4 aB .Ċ x y z . e Ì ģ"),
    ],
)
def test_each_pre_tokenizer_has_its_own_rules(tmp_path, pre, expected):
    keys = converted(tiny.tokenizer_json()) | {"model": "gpt2", "pre": pre, "bos_token_id": 0}
    keys["merges"] += ["1 2", "12 3", "123 4", "a B", ". Ċ"]
    keys["tokens"] += ["12", "123", "1234", "aB", ".Ċ", "xyz"]
    keys["token_type"] += [1] * 6
    assert spelling(translated(tmp_path, keys), "1234aB.\nxyz.e\u0301") == expected


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("qwen2", "It|'s| a我们| क|ि|1|/\n|/x"),
        ("qwen35", "It|'s| a我们| कि|1|/\n|/x"),
        ("gpt-4o", "It's| a我们| कि|1|/\n/|x"),
        ("kimi-k2", "It's| a|我们| कि|1|/\n|/x"),
        ("deepseek-v3", "It|'s| a|我们| कि|1|/\n|/x"),
    ],
)
def test_words_end_where_the_original_tokenizer_ends_them(tmp_path, pre, expected):
    """Every run of the text's bytes is a token, so each word becomes one."""
    keys = converted(tiny.tokenizer_json()) | {"model": "gpt2", "pre": pre, "merges": []}
    text, letters = expected.replace("|", ""), gguf.vocab.bytes_to_unicode()
    spelt = "".join(letters[byte] for byte in text.encode())
    runs = [spelt[i:j] for i in range(len(spelt)) for j in range(i + 2, len(spelt) + 1)]
    runs = sorted(set(runs), key=len)
    keys["merges"] = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    keys["tokens"] += [run for run in runs if run not in keys["tokens"]]
    keys["token_type"] += [1] * len(runs)
    tokenizer = translated(tmp_path, keys)
    assert "|".join(tokenizer.decode_all([id]) for id in tokenizer.encode(text)) == expected


def test_gemma_4_has_its_own_merges_and_starts_no_word(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "▁a", "<turn|>"]
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [2, 3, 3, *[1] * 5, 3]}
    tokenizer = translated(tmp_path, keys | {"merges": ["▁ a", "a b"], "bos_token_id": 1})
    assert spelling(tokenizer, "ab ab<turn|>") == "<s> ab ▁a b <turn|>"


def test_harmony_goes_on_after_the_end_of_a_message():
    def ends(*tokens):
        keys = {"tokens": tokens, "token_type": np.full(len(tokens), 3), "eos_token_id": 0}
        return Vocabulary(keys).special_ids()["eos_token_id"]

    assert (ends("<|return|>", "<|end|>", "<|call|>"), ends("</s>", "<|end|>")) == ([0, 2], [0, 1])
    assert ends("</s>", "<|im_end|>", "<|im_end|>") == [0, 1, 2]


def test_sentencepiece_merges_by_score_and_starts_words_as_the_file_says(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "!", "▁", "a", "b", "c", "ab", "bc", "▁a", "<b>"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[1] * 8, 4]}
    keys["scores"] = [0.0] * 8 + [-3.0, -1.0, -2.0, 0.0]
    tokenizer = translated(tmp_path, keys)
    assert spelling(tokenizer, "abc!??</s>ab<b>") == "<s> ▁a bc ! <unk> </s> ▁a b <b>"
    assert (tokenizer.special_id("</s>"), tokenizer.special_id("<b>")) == (2, None)
    flags = {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}
    assert spelling(translated(tmp_path, keys | flags), "ab a") == "ab ▁a </s>"
    mistral = keys | {"tokens": [*tokens[:-1], "[INST]"]}
    assert spelling(translated(tmp_path, mistral), "a[INST] a") == "<s> ▁a [INST] ▁a"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_token_that_is_listed_again_decodes_under_each_id(tmp_path, kind):
    space = "Ġ" if kind == "gpt2" else "▁"
    tokens = ["<unk>", "<s>", "</s>", space, "a", f"{space}a", f"{space}a", f"{space}a", "b"]
    keys = {"model": kind, "pre": "gpt-2", "tokens": tokens, "token_type": [2, 3, 3, *[1] * 6]}
    tokenizer = translated(tmp_path, keys | {"merges": [f"{space} a"], "scores": [-1.0] * 9})
    assert [tokenizer.pieces()[token] for token in (5, 6, 7, 8)] == [b" a", b" a", b" a", b"b"]
    assert tokenizer.decode_all([8, 5, 6]) == "b a a"
    assert tokenizer.encode("b a", add_special_tokens=False)[-1] == 7


def test_t5_gets_back_its_sentinels(tmp_path):
    tokens = [
        "<pad>",
        "</s>",
        "<unk>",
        "▁",
        "a",
        "b",
        "▁a",
        "ab",
        *(f"[PAD{i}]" for i in range(104)),
    ]
    keys = {"model": "t5", "tokens": tokens, "token_type": [3, 3, 2, *[1] * 5, *[5] * 104]}
    keys |= {"scores": [0.0] * 3 + [-1.0, -3.0, -5.0, -2.0, -4.0] + [-1e4] * 104}
    tokenizer = translated(tmp_path, keys | {"remove_extra_whitespaces": True})
    assert tokenizer.encode("ab   a?<extra_id_0>") == [3, 7, 6, 2, 107, 1]


def test_an_unknown_pre_tokenizer_gives_way_to_a_tokenizer_beside(tmp_path):
    tiny.write_tokenizer(tmp_path, "sentencepiece")
    keys = converted(tiny.tokenizer_json()) | {"model": "gpt2", "pre": "gpt-2"}
    assert spelling(translated(tmp_path, keys), " the") == "Ġthe"
    assert spelling(translated(tmp_path, keys | {"pre": "new"}), " the") == "<s> ▁the"


@pytest.mark.checkpoints
@pytest.mark.parametrize(
    ("name", "pre"),
    list(zip(cases.MODELS + cases.BASE_MODELS, ["smollm", "dbrx", "gpt-2", None], strict=True)),
)
def test_real_vocabularies_give_the_originals_ids(tmp_path, name, pre):
    file = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    original = json.loads(file.read_text())
    original["model"].setdefault("type", "BPE")
    if pre:
        tokenizer = translated(tmp_path, converted(original) | {"model": "gpt2", "pre": pre})
    else:
        del original["model"]["vocab"][32_000:], original["added_tokens"][3:]
        table = base64.b64decode(original["normalizer"]["normalizers"][0]["precompiled_charsmap"])
        keys = {"model": "t5", "precompiled_charsmap": table, "remove_extra_whitespaces": True}
        keys |= converted(original, spare_rows=128)
        tokenizer = translated(tmp_path, keys, families.CONFIGS["flan-t5"])
    assert list(map(tokenizer.encode, TEXTS)) == list(map(Tokenizer(file.parent).encode, TEXTS))
