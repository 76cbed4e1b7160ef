"""Embeddings, reranking and classification, over a real socket."""

import json

import numpy as np
import openai
import pytest
from scipy.special import logit

from jaxllm import LLM
from tests import pooling
from tests.api.conftest import in_thread, send
from tests.models.test_pooling import expected

QUERY, DOCUMENTS = pooling.TEXTS[0], pooling.TEXTS[:4]


def serve(tmp_path_factory, name):
    folder = pooling.write_checkpoint(tmp_path_factory.mktemp(name), name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxllm.ops.cpu.backend.CpuBackend.buckets", lambda _, largest: [largest])
        llm = LLM(folder, max_num_seqs=4, max_num_batched_tokens=pooling.MAX_LENGTH)
    return in_thread(llm)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with serve(tmp_path_factory, "bert") as running:
        yield running


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with serve(tmp_path_factory, "bert-reranker") as running:
        yield running


def post(server, path, status=200, **body):
    response, data = send(server, path, body)
    assert response.status == status, data
    return json.loads(data)


def embed(server, given, **options):
    """The client asks for base64 by default, which its own strict types refuse."""
    reply = server.lenient.embeddings.create(model="tiny", input=given, **options)
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.float32([entry.embedding for entry in reply.data])


def test_texts_and_ids_give_the_same_vectors_in_either_encoding(embedder):
    wanted = expected("bert", "plain")[:5]
    vectors = embed(embedder, pooling.TEXTS, encoding_format="float")
    np.testing.assert_allclose(vectors, wanted, atol=2e-5)
    ids = [post(embedder, "/tokenize", prompt=text)["tokens"] for text in pooling.TEXTS]
    np.testing.assert_array_equal(embed(embedder, ids * 5), np.tile(vectors, (5, 1)))
    for one in (pooling.TEXTS[0], ids[0]):
        np.testing.assert_array_equal(embed(embedder, one), vectors[:1])
    bare = embed(embedder, [ids[0][1:-1]], extra_body={"add_special_tokens": True})
    np.testing.assert_array_equal(bare, vectors[:1])
    usage = post(embedder, "/v1/embeddings", input=ids)["usage"]
    assert usage == dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, ids)))


def test_dimensions_prompts_and_truncation(embedder):
    options = {"dimensions": 8, "encoding_format": "float"}
    for extra, key in (
        ({"input_type": "query"}, "query"),
        ({"prompt_name": "passage"}, "document"),
    ):
        own = embed(embedder, pooling.LONG, extra_body=extra | {"truncate": True}, **options)
        wanted = expected("bert", key)[-1, :8]
        np.testing.assert_allclose(own[0], wanted / np.linalg.norm(wanted), atol=5e-5)
    reply = post(embedder, "/v1/embeddings", input="a b " * 900_000, truncate_prompt_tokens=9)
    assert reply["usage"]["prompt_tokens"] == 9
    reply = post(embedder, "/v2/embed", texts=DOCUMENTS, input_type="search_document")
    wanted = expected("bert", "document")[:4]
    np.testing.assert_allclose(reply["embeddings"]["float"], wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": ["a", pooling.LONG]}, "input 1: .* maximum context length is 160 tokens"),
        ({"input": []}, "has 0 entries"),
        ({"input": ["a"] * 2049}, "from 1 to 2,048"),
        ({"input": ["a", 5]}, "input 1: it must be a string or a list"),
        ({"input": [2, "a", 3]}, "must be a string or a list"),
        ({"input": [2, 300, 3]}, "300"),
        ({"input": [[9, 10]]}, "check_embedding_ctx_length=False"),
        ({"input": [[]], "add_special_tokens": False}, "it is empty"),
        ({"input": "a", "dimensions": 73}, "from 1 to 72"),
        ({"input": "a", "prompt_name": "title"}, "there are query, passage, document"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "must be positive"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "leave no room"),
        ({"input": "a", "normalize": False}, "normalize is False"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"messages": pooling.CHAT}, "no chat template"),
        ({}, "either input or messages"),
    ],
)
def test_bad_inputs_are_refused(embedder, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        embedder.client.post("embeddings", body=body, cast_to=object)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_are_ranked(reranker, path):
    wanted = expected("bert-reranker", "scores")[:4]
    documents = [*DOCUMENTS[:3], {"text": DOCUMENTS[3], "id": 7}]
    results = post(reranker, path, query=QUERY, documents=documents)["results"]
    assert [result["index"] for result in results] == np.argsort(-wanted).tolist()
    for result in results:
        assert result["relevance_score"] == pytest.approx(wanted[result["index"]], abs=1e-5)
        assert result["document"]["text"] == DOCUMENTS[result["index"]]
    options = {"top_n": 1, "return_documents": False}
    (best,) = post(reranker, path, query=QUERY, documents=documents, **options)["results"]
    assert best | {"document": results[0]["document"]} == results[0] != best


def test_a_long_document_is_cut_only_if_the_request_says_so(reranker):
    body = {"query": QUERY, "documents": [pooling.LONG]}
    assert post(reranker, "/v2/rerank", 400, **body)["error"]["code"] == "context_length_exceeded"
    (result,) = post(reranker, "/v2/rerank", **body, max_tokens_per_doc=4096)["results"]
    wanted = expected("bert-reranker", "scores")[4]
    assert result["relevance_score"] == pytest.approx(wanted, abs=1e-5)


def test_score_and_classify_have_vllms_forms(reranker, embedder):
    wanted = expected("bert-reranker", "scores")[:4]
    for body in (
        {"text_1": QUERY, "text_2": DOCUMENTS},
        {"queries": [QUERY] * 4, "items": DOCUMENTS},
    ):
        data = post(reranker, "/score", use_activation=False, **body)["data"]
        np.testing.assert_allclose([entry["score"] for entry in data], logit(wanted), atol=1e-4)
    error = post(reranker, "/score", 400, queries=["a", "b"], documents=DOCUMENTS)["error"]
    assert "2 queries and 4 documents" in error["message"]

    (entry,) = post(reranker, "/classify", input=QUERY, use_activation=False)["data"]
    probs = pytest.approx(expected("bert-reranker", "logits")[0], abs=5e-5)
    assert entry == {"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}

    cosines = expected("bert", "document")[:4] @ expected("bert", "query")[0]
    data = post(embedder, "/v1/score", queries=QUERY, documents=DOCUMENTS)["data"]
    np.testing.assert_allclose([entry["score"] for entry in data], cosines, atol=2e-5)


def test_a_route_says_what_kind_of_model_it_needs(embedder, reranker):
    chat = {"messages": pooling.CHAT}
    for server, path, body, message in [
        (
            embedder,
            "/v1/chat/completions",
            chat,
            "needs a language model, and this is an embedding",
        ),
        (reranker, "/v1/messages", chat, "needs a language model, and this is a reranker"),
        (embedder, "/classify", {"input": "a"}, "needs a sequence-classification model"),
        (reranker, "/v1/embeddings", {"input": "a"}, "needs an embedding model"),
    ]:
        assert message in post(server, path, 400, **body)["error"]["message"]
    assert (
        b'request_success_total{finished_reason="stop"'
        in send(embedder, "/metrics", None, "GET")[1]
    )
    assert "/v2/rerank" in json.loads(send(embedder, "/openapi.json", None, "GET")[1])["paths"]
