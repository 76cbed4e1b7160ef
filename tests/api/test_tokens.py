import json

import pytest

from tests import tiny
from tests.api.conftest import send


def post(server, path, **body):
    return json.loads(send(server, path, body)[1])


def test_a_text_goes_to_ids_and_back_whatever_its_length(server):
    text = "the 😀" * 200
    found = post(server, "/tokenize", prompt=text, return_token_strs=True)
    vocabulary = tiny.tokenizer_json()["model"]["vocab"]
    assert [vocabulary[entry] for entry in found["token_strs"]] == found["tokens"]
    assert found["count"] == len(found["tokens"]) > found["max_model_len"] == 512
    assert post(server, "/detokenize", tokens=found["tokens"]) == {"prompt": f"<s>{text}"}
    bare = post(server, "/tokenize", prompt=text, add_special_tokens=False)
    assert bare["tokens"] == found["tokens"][1:]
    assert post(server, "/detokenize", tokens=[299]) == {"prompt": ""}, "the model may emit it"


def test_tokenizer_info(server):
    info = json.loads(send(server, "/tokenizer_info", method="GET")[1])
    assert (info["eos_token"], info["pad_token"], info["vocab_size"]) == ("</s>", None, 300)
    assert info["chat_template"] == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "use 'tiny'"),
        ("/detokenize", {"tokens": [2**40]}, "the vocabulary is 0 to 299"),
    ],
)
def test_bad_bodies(server, path, body, message):
    assert message in post(server, path, **body)["error"]["message"]
