"""What a pooling model can be asked: to embed texts, to classify them, or to score pairs.

A task has the requests to run, and turns their vectors into its results.
"""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import RequestError, brief
from jaxllm.layers.pooling import Pooling, ScoreActivation
from jaxllm.request.factory import RequestFactory
from jaxllm.request.pooling import Input, Pair, PoolingInputs, PoolingParams
from jaxllm.request.request import Request

Vector = NDArray[np.float32]


class Task:
    requests: list[Request]

    def results(self) -> list[Any]:
        raise NotImplementedError

    @property
    def vectors(self) -> list[Vector]:
        """Call it once the requests have run."""
        vectors: list[Any] = [request.pooled for request in self.requests]
        return vectors

    @property
    def num_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)


class Embed(Task):
    def __init__(
        self,
        factory: RequestFactory,
        inputs: Sequence[Input],
        params: PoolingParams,
        dimensions: int | None = None,
    ) -> None:
        pooling = factory.pooling
        if pooling is None or pooling.labels:
            raise factory.wrong_model("embedding", "an embedding model")
        width = factory.pooled_width
        if dimensions is not None and not (
            isinstance(dimensions, Integral) and 0 < dimensions <= width
        ):
            message = f"dimensions is {brief(dimensions)}; it must be from 1 to {width}"
            raise RequestError(message, "dimensions")
        self._dimensions = dimensions or width
        self._normalizes = pooling.normalize and self._dimensions < width
        self.requests = PoolingInputs(factory, params).create_all(inputs)

    def results(self) -> list[Vector]:
        """A model's unit vectors have length 1 again after they are shortened."""
        vectors = [vector[: self._dimensions] for vector in self.vectors]
        return list(map(_unit, vectors)) if self._normalizes else vectors


class Classify(Task):
    def __init__(
        self,
        factory: RequestFactory,
        inputs: Sequence[Input],
        params: PoolingParams,
        use_activation: bool = True,
    ) -> None:
        if factory.pooling is None or not factory.pooling.labels:
            raise factory.wrong_model("classification", "a sequence-classification model")
        self._pooling: Pooling = factory.pooling
        self._activation = factory.pooling.activation if use_activation else "identity"
        self.requests = PoolingInputs(factory, params).create_all(inputs)

    def results(self) -> list[tuple[str, Vector]]:
        """Each input's likeliest label, and its scores for all."""
        labels = self._pooling.labels
        return [(labels[x.argmax()], _activate(self._activation, x)) for x in self.vectors]


class Score(Task):
    """A cross-encoder reads each pair. With an embedding model, a score is a cosine similarity."""

    def __init__(
        self,
        factory: RequestFactory,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        use_activation: bool = True,
    ) -> None:
        pooling = factory.pooling
        if pooling is None or len(pooling.labels) > 1:
            raise factory.wrong_model("scoring", "a reranker with one label, or an embedding model")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"there are {len(queries)} queries and {len(documents)} documents; give one "
                "query, or one for each document",
                "queries",
            )
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise RequestError("queries and documents must be strings", "documents")
        self._is_cross, self._num_documents = bool(pooling.labels), len(documents)
        self._activation = pooling.activation if use_activation else "identity"
        if self._is_cross:
            pairs = (Pair(queries[i % len(queries)], text) for i, text in enumerate(documents))
            self.requests = PoolingInputs(factory, params).create_all(pairs)
            return
        most = params.max_tokens_per_doc or params.truncate_prompt_tokens
        for_documents = replace(params, prompt_name="document", truncate_prompt_tokens=most)
        self.requests = PoolingInputs(factory, for_documents).create_all(documents)
        for_queries = replace(params, prompt_name="query")
        self.requests += PoolingInputs(factory, for_queries).create_all(queries)

    def results(self) -> list[float]:
        if self._is_cross:
            return [float(_activate(self._activation, logits)[0]) for logits in self.vectors]
        units = list(map(_unit, self.vectors))
        documents, queries = units[: self._num_documents], units[self._num_documents :]
        return [float((own * queries[i % len(queries)]).sum()) for i, own in enumerate(documents)]


def _unit(vector: Vector) -> Vector:
    unit: Vector = vector / max(np.sqrt(np.square(vector).sum()), np.float32(1e-12))
    return unit


def _activate(kind: ScoreActivation, logits: Vector) -> Vector:
    if kind == "identity":
        return logits
    total = np.logaddexp.reduce(logits) if kind == "softmax" else np.logaddexp(0, logits)
    scores: Vector = np.exp(logits - total)
    return scores
