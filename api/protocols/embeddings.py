"""OpenAI's /v1/embeddings, and Cohere's /v2/embed."""

import base64
from dataclasses import replace
from typing import Any, ClassVar, Literal

from jaxllm.api.jobs.job import Json
from jaxllm.api.protocols.pooling import InputsBody, PoolingBody, check_count
from jaxllm.request.factory import RequestFactory
from jaxllm.request.pooling import SIDES, PoolingParams
from jaxllm.request.tasks import Embed, Vector

Encoding = Literal["float", "base64"]


class EmbeddingsBody(InputsBody[Embed], kw_only=True):
    only: ClassVar[dict[str, tuple[Any, ...]]] = InputsBody.only | {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "output_dtype": ("float",),
        **dict.fromkeys(("normalize", "use_activation"), (True,)),
    }

    encoding_format: Encoding | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None

    def task(self, factory: RequestFactory, params: PoolingParams) -> Embed:
        name = self.prompt_name or self.input_type
        params = replace(params, prompt_name=name, add_special_tokens=self.add_special_tokens)
        return Embed(factory, self.inputs(factory), params, self.dimensions)

    def answer(self, task: Embed) -> Json:
        vectors = (_encode(vector, self.encoding_format) for vector in task.results())
        data = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)]
        return {"data": data}


class CohereEmbedBody(PoolingBody[Embed], kw_only=True):
    only: ClassVar[dict[str, tuple[Any, ...]]] = PoolingBody.only | {"images": (), "inputs": ()}

    texts: list[str]
    input_type: str | None = None
    embedding_types: list[Encoding] | None = None
    output_dimension: int | None = None
    max_tokens: int | None = None

    def task(self, factory: RequestFactory, params: PoolingParams) -> Embed:
        """Cohere's clients must name a type. Those that are not for a search take no prompt."""
        check_count(self.texts, "texts")
        name = self.input_type if self.input_type in SIDES else None
        most = self.max_tokens or params.truncate_prompt_tokens
        params = replace(params, prompt_name=name, truncate_prompt_tokens=most)
        return Embed(factory, self.texts, params, self.output_dimension)

    def answer(self, task: Embed) -> Json:
        vectors, kinds = task.results(), set(self.embedding_types or ["float"])
        return {"embeddings": {kind: [_encode(x, kind) for x in vectors] for kind in kinds}}


def _encode(vector: Vector, encoding: str | None) -> Any:
    if encoding == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
