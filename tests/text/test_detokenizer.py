import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.reasoning import HARMONY
from jaxllm.text.tokenizer import Tokenizer
from tests import tiny


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    found = {}
    for style in ("byte-level", "sentencepiece"):
        folder = tmp_path_factory.mktemp(style)
        tiny.write_tokenizer(folder, style)
        found[style] = Tokenizer(folder)
    return found


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_a_text_cut_anywhere_continues_with_its_spaces_and_whole_characters(tokenizers, style):
    tokenizer, text = tokenizers[style], "Hello the world 日本語🙂 é\ufffd the"
    ids = tokenizer.encode(text)
    for cut in range(2, len(ids)):
        detokenizer = Detokenizer(tokenizer.pieces(), ids[:cut])
        output = "".join(map(detokenizer.push, ids[cut:])) + detokenizer.flush()
        prompt = b"".join(tokenizer.pieces()[token] for token in ids[:cut]).decode(errors="ignore")
        assert prompt.lstrip() + output == text


@given(st.lists(st.integers(0, 299), max_size=30), st.booleans())
def test_any_ids_give_the_librarys_text(tokenizers, ids, skip):
    tokenizer = tokenizers["byte-level"]
    detokenizer = Detokenizer(tokenizer.pieces(skip), [0])
    output = "".join(map(detokenizer.push, ids)) + detokenizer.flush()
    known = [token for token in ids if tokenizer._core.id_to_token(token) is not None]
    assert output == tokenizer._core.decode(known, skip_special_tokens=skip)


@pytest.mark.parametrize(
    ("thinking", "text", "stops", "expected"),
    [
        ("begun", "a\nx</think>\n\nbx\nc", ["x", "\n"], "a\nx</think>\n\nb"),
        ("maybe", "\n<think>x</think>ax", ["x", "\n"], "\n<think>x</think>a"),
        ("maybe", "<thx<think>", ["x"], "<th"),
        ("begun", "x</think>a", ["</think>"], "x"),
        ("begun", "x</thi", ["x"], "x</thi"),
    ],
)
def test_stops_apply_after_the_reasoning_however_it_is_cut(thinking, text, stops, expected):
    for size in range(1, len(text) + 1):
        pieces = [text[at : at + size].encode() for at in range(0, len(text), size)]
        detokenizer, sent = Detokenizer(pieces, [], stops, thinking=thinking), ""
        for token in range(len(pieces)):
            sent += "" if detokenizer.stopped_by else detokenizer.push(token)
        assert sent + detokenizer.flush() == expected


@pytest.mark.parametrize(
    "before", ["", "<|channel|>analysis<|message|>a.<|end|><|start|>assistant"]
)
def test_stops_do_not_apply_to_harmonys_headers(before):
    start = f"{before}<|channel|>final<|message|>Ye"
    pieces = [character.encode() for character in f"{start}ah"]
    detokenizer, sent = Detokenizer(pieces, [], ["a"], thinking="maybe", reasoning=HARMONY), ""
    for token in range(len(pieces)):
        sent += "" if detokenizer.stopped_by else detokenizer.push(token)
    assert sent == start


def test_a_hidden_token_can_complete_a_stop_and_otherwise_leaves_no_text():
    pieces = [b"<h>", b"a", b"b", b"<", b"h>"]

    def run(*tokens, keep=False):
        detokenizer = Detokenizer(pieces, [], ["<h>b", ">aa"], keep, hidden={0})
        return "".join(map(detokenizer.push, tokens)) + detokenizer.flush(), detokenizer.stopped_by

    assert run(1, 0, 0, 2) == ("a", "<h>b")
    assert run(1, 0, 2, keep=True) == ("a<h>b", "<h>b")
    assert run(0, 1, 2, 0) == ("ab", None)
    assert run(3, 4, 1) == ("<h>a", None)


def _ends_after(text, stop, start, length):
    return text.startswith(stop, start) and start + len(stop) > length


words = st.text("abé", min_size=1, max_size=4)


@given(st.lists(words, max_size=8), st.lists(words, max_size=3), st.integers(0, 3))
def test_only_what_could_become_a_stop_is_held_back(pieces, stops, min_tokens):
    vocabulary = ["ab", *pieces]  # the first is the prompt, in which nothing may match
    detokenizer = Detokenizer([word.encode() for word in vocabulary], [0], stops)
    sent = text = ""
    for token, piece in enumerate(pieces, start=1):
        sent += detokenizer.push(token, token > min_tokens)
        old, text = len(text), text + piece
        found = [i for s in stops for i in range(len(text)) if _ends_after(text, s, i, old)]
        if found and token > min_tokens:
            assert detokenizer.stopped_by in stops
            assert sent + detokenizer.flush() == text[: min(found)]
            return
        open_ends = [i for i in range(len(text)) if any(s[:-1].startswith(text[i:]) for s in stops)]
        assert sent == text[: min(open_ends, default=len(text))]
    assert not detokenizer.stopped_by
    assert sent + detokenizer.flush() == text
