"""Starts an engine, and prints its peak and resident memory beside the size of its weights.

python benchmarks/memory.py [MODEL] [--backend xla]
"""

import resource
import sys
import time

import cyclopts
import psutil

import jaxllm
from jaxllm.runner.memory import gigabytes


def measure(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    *,
    backend: str = "auto",
    dtype: str = "auto",
) -> None:
    start = time.perf_counter()
    llm = jaxllm.LLM(model, backend=backend, dtype=dtype)
    seconds = time.perf_counter() - start
    plan = llm._engine.runner.sizes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sizes = {
        "weights": plan.weight_bytes,
        "limit (1.3 x weights + 0.7 GB)": int(1.3 * plan.weight_bytes + 0.7e9),
        "peak until ready": peak if sys.platform == "darwin" else peak * 1024,
        "resident when ready": psutil.Process().memory_info().rss,
        "cache pool, when full": plan.cache_bytes,
    }
    for name, size in sizes.items():
        print(f"{name:32}{gigabytes(size):>10}")
    print(f"{'ready after':32}{seconds:8.1f} s")


if __name__ == "__main__":
    cyclopts.run(measure)
