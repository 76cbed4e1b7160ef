"""The examples of docs/embeddings.md, and Cohere's clients, against real models."""

import cohere
import numpy as np
import pytest

from tests import pooling
from tests.clients.examples import run_example
from tests.helpers import serving
from tests.models.test_pooling import expected

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", pooling.REAL_RERANKER


@pytest.fixture(scope="module")
def urls():
    with serving(EMBEDDER) as (_, first, _), serving(RERANKER) as (_, second, _):
        yield [url.removesuffix("/v1") for url in (first, second)]


def test_retrieval(urls, tmp_path):
    answer = run_example("embeddings.md", "Retrieval", urls, tmp_path)
    assert answer == "Berlin has about 3.7 million inhabitants.\n"


def test_langchain(urls, tmp_path):
    assert run_example("embeddings.md", "LangChain", urls, tmp_path) == "Cats purr.\n"


def test_the_python_examples(tmp_path):
    width, score = run_example("embeddings.md", "In Python", [], tmp_path).split()
    assert width == "384"
    assert 0.4 < float(score) < 1
    script = "import jax, jaxllm\n{}print(loss, slopes.keys() == weights.keys())".format
    loss, is_whole = run_example("functional.md", "`embed`", [], tmp_path, script).split()
    assert 0 < float(loss) < 0.1
    assert is_whole == "True"


def test_coheres_client_gets_the_vectors_of_sentence_transformers(urls):
    reply = cohere.ClientV2(base_url=urls[0], api_key="unused").embed(
        model=EMBEDDER,
        texts=pooling.REAL_TEXTS,
        input_type="search_document",
        embedding_types=["float"],
        truncate="END",
    )
    np.testing.assert_allclose(reply.embeddings.float_, expected(EMBEDDER), atol=1e-5)


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_get_the_scores_of_sentence_transformers(urls, kind):
    reply = kind(base_url=urls[1], api_key="unused").rerank(
        model=RERANKER, query=pooling.TEXTS[0], documents=pooling.REAL_TEXTS[:-1], top_n=3
    )
    scores = expected(RERANKER).ravel()[:-1]  # the last text is too long
    best = np.argsort(-scores)[:3]
    assert [result.index for result in reply.results] == list(best)
    np.testing.assert_allclose([x.relevance_score for x in reply.results], scores[best], atol=1e-4)
