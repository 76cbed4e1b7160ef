"""/v1/rerank as Cohere and Jina have it, and vLLM's /score and /classify."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from jaxllm.api.jobs.job import Json
from jaxllm.api.protocols.pooling import InputsBody, PoolingBody, check_count
from jaxllm.errors import RequestError
from jaxllm.request.factory import RequestFactory
from jaxllm.request.pooling import PoolingParams
from jaxllm.request.tasks import Classify, Score

# The names that vLLM's versions have had for a score's two sides.
SPELLINGS = {"queries": ("text_1", "data_1"), "documents": ("text_2", "data_2", "items")}


class RerankBody(PoolingBody[Score], kw_only=True):
    """A document is a text, or an object with `text` or with the fields in `rank_fields`."""

    query: str
    documents: list[str | Json]
    top_n: Annotated[int, msgspec.Meta(ge=0)] | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: int | None = None
    use_activation: bool | None = None

    def task(self, factory: RequestFactory, params: PoolingParams) -> Score:
        check_count(self.documents, "documents")
        texts = [self._text(index, document) for index, document in enumerate(self.documents)]
        params = replace(params, max_tokens_per_doc=self.max_tokens_per_doc)
        return Score(factory, [self.query], texts, params, self.use_activation is not False)

    def answer(self, task: Score) -> Json:
        ranking = sorted(enumerate(task.results()), key=lambda pair: -pair[1])
        results: list[Json] = []
        for index, score in ranking[: self.top_n or None]:
            results.append({"index": index, "relevance_score": score})
            if self.return_documents is not False:
                given = self.documents[index]
                results[-1]["document"] = {"text": given} if isinstance(given, str) else given
        return {"results": results}

    def _text(self, index: int, document: str | Json) -> str:
        if isinstance(document, str):
            return document
        names = dict.fromkeys(self.rank_fields or ["text"])
        if missing := [name for name in names if not isinstance(document.get(name), str)]:
            raise RequestError(
                f"documents[{index}] has no text in {missing[0]!r:.100}", "documents"
            )
        return "\n".join(document[name] for name in names)


class ScoreBody(PoolingBody[Score], kw_only=True):
    """`queries` and `documents` may also be called `text_1` and `text_2`."""

    queries: str | list[str]
    documents: str | list[str]
    use_activation: bool | None = None

    @classmethod
    def adopt(cls, given: dict[str, Any]) -> None:
        super().adopt(given)
        for name, others in SPELLINGS.items():
            for other in given.keys() & others:
                if given.get(name) is None:
                    given[name] = given[other]

    def task(self, factory: RequestFactory, params: PoolingParams) -> Score:
        queries, documents = (
            [side] if isinstance(side, str) else side for side in (self.queries, self.documents)
        )
        check_count(documents, "documents")
        return Score(factory, queries, documents, params, self.use_activation is not False)

    def answer(self, task: Score) -> Json:
        scores = enumerate(task.results())
        return {"data": [{"object": "score", "index": i, "score": score} for i, score in scores]}


class ClassifyBody(InputsBody[Classify], kw_only=True):
    use_activation: bool | None = None

    def task(self, factory: RequestFactory, params: PoolingParams) -> Classify:
        params = replace(params, add_special_tokens=self.add_special_tokens)
        return Classify(factory, self.inputs(factory), params, self.use_activation is not False)

    def answer(self, task: Classify) -> Json:
        data = [
            {"index": index, "label": label, "probs": scores.tolist(), "num_classes": len(scores)}
            for index, (label, scores) in enumerate(task.results())
        ]
        return {"data": data}
