"""LLM serving in pure JAX. This module holds the public names, and imports each on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxllm.engine.llm import LLM, CompletionOutput, RequestOutput
    from jaxllm.errors import JaxllmError
    from jaxllm.scheduler.params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "JaxllmError", "RequestOutput", "SamplingParams"]

_HOMES = {
    "LLM": "engine.llm",
    "CompletionOutput": "engine.llm",
    "JaxllmError": "errors",
    "RequestOutput": "engine.llm",
    "SamplingParams": "scheduler.params",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'jaxllm' has no attribute {name!r}")
        return getattr(importlib.import_module(f"jaxllm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
