"""LLM serving in pure JAX. This module holds the public names, and imports each on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxllm.collector import collecting_rarely

if TYPE_CHECKING:
    from jaxllm.batch import Batch
    from jaxllm.cache.paged import PagedKVCache
    from jaxllm.checkpoint.preparing import prepare
    from jaxllm.engine.llm import LLM
    from jaxllm.errors import JaxllmError
    from jaxllm.functional.adapters import load_adapter, merge, new_adapter
    from jaxllm.functional.generation.generating import Generation, generate
    from jaxllm.functional.initializing import init
    from jaxllm.functional.loading import load
    from jaxllm.functional.saving import save
    from jaxllm.functional.sequences.distributions import logits
    from jaxllm.functional.sequences.embedding import embed
    from jaxllm.functional.sequences.scoring import score
    from jaxllm.models.adapters import stack_adapters
    from jaxllm.request.params import SamplingParams, StructuredOutputsParams
    from jaxllm.request.results import CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "Batch",
    "CompletionOutput",
    "Generation",
    "JaxllmError",
    "Logprob",
    "PagedKVCache",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "embed",
    "generate",
    "init",
    "load",
    "load_adapter",
    "logits",
    "merge",
    "new_adapter",
    "prepare",
    "save",
    "score",
    "stack_adapters",
]

_HOMES = {
    "LLM": "engine.llm",
    "Batch": "batch",
    "CompletionOutput": "request.results",
    "Generation": "functional.generation.generating",
    "JaxllmError": "errors",
    "Logprob": "request.results",
    "PagedKVCache": "cache.paged",
    "RequestOutput": "request.results",
    "SamplingParams": "request.params",
    "StructuredOutputsParams": "request.params",
    "embed": "functional.sequences.embedding",
    "generate": "functional.generation.generating",
    "init": "functional.initializing",
    "load": "functional.loading",
    "load_adapter": "functional.adapters",
    "logits": "functional.sequences.distributions",
    "merge": "functional.adapters",
    "new_adapter": "functional.adapters",
    "prepare": "checkpoint.preparing",
    "save": "functional.saving",
    "score": "functional.sequences.scoring",
    "stack_adapters": "models.adapters",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxllm' has no attribute {name!r}")
        with collecting_rarely():
            return getattr(importlib.import_module(f"jaxllm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
