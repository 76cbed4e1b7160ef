"""How far each type of KV cache moves a model's predictions from those with a float32 cache.

    python benchmarks/cache_error.py TEXT_FILE [--model MODEL] [--tokens 2048] [--backend auto]

It prints the mean KL divergence over the text's first tokens, taken as one sequence.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxllm
from jaxllm.cache.paged import bytes_per_block

TYPES = "float32", "bfloat16", "int8", "float8_e4m3fn", "float8_e5m2"
STEP, BLOCK = 256, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    model, params, tokenizer = jaxllm.load(options.model, backend=options.backend)
    params = jaxllm.prepare(model, params)
    ids = np.int32(tokenizer.encode(options.text.read_text())[: options.tokens])

    @jax.jit
    def predict(params, batch, cache):
        hidden, cache = model.apply({"params": params}, batch, cache)
        return jax.nn.log_softmax(model.apply({"params": params}, hidden, method="logits")), cache

    caches = {name: model.new_cache(len(ids) // BLOCK + 2, BLOCK, name) for name in TYPES}
    batch, totals = jaxllm.Batch.start(caches["float32"], seqs=1), dict.fromkeys(TYPES, 0.0)
    for start in range(0, len(ids), STEP):
        batch, logprobs = batch.extend(ids[None, start : start + STEP]), {}
        for name in TYPES:
            logprobs[name], caches[name] = predict(params, batch, caches[name])
            exact = logprobs["float32"]
            totals[name] += float((jnp.exp(exact) * (exact - logprobs[name])).sum())

    print(f"{len(ids):,} tokens, {model.backend.describe()}")
    for name in TYPES:
        size = sum(bytes_per_block(model.backend, model.cache_layout(BLOCK, name))) // BLOCK
        print(f"{name:14} {size:8,} bytes per token   mean KL {totals[name] / len(ids):.2e}")


if __name__ == "__main__":
    main()
