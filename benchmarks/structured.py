"""Measures how much of a free batch's speed is left when a JSON schema constrains it.

    python benchmarks/structured.py [MODEL]

Both batches sample the same number of tokens from the same prompts, in turns. The schema is a long
list of records, so that no output ends early. Compiling it for each request is part of the time.
"""

import argparse
import gc
import statistics
import time

from jaxllm import LLM, SamplingParams, StructuredOutputsParams

TOKENS, ROUNDS = 96, 7
PERSON = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "born": {"type": "string", "format": "date"},
    "role": {"enum": ["engineer", "teacher", "doctor"]},
    "about": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{2,12}$"}},
}
RECORD = {"type": "object", "properties": PERSON, "required": list(PERSON)}
SCHEMA = StructuredOutputsParams(json={"type": "array", "items": RECORD, "minItems": 50})


def speed(llm: LLM, size: int, wanted: StructuredOutputsParams | None, seed: int) -> float:
    params = [
        SamplingParams(max_tokens=TOKENS, ignore_eos=True, seed=seed + i, structured_outputs=wanted)
        for i in range(size)
    ]
    start = time.perf_counter()
    results = llm.generate(["People, in JSON:\n"] * size, params)
    seconds = time.perf_counter() - start
    assert all(len(result.outputs[0].token_ids) == TOKENS for result in results)
    return size * TOKENS / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    llm = LLM(parser.parse_args().model, max_model_len=1024, speculative_tokens=0)
    speed(llm, 1, SCHEMA, 0)  # indexes the vocabulary, which a server does at its start
    gc.collect()
    gc.freeze()
    print("| Sequences | Free, tokens/s | Constrained | Median ratio (range) |\n|---|---|---|---|")
    for size in (1, 8, 32):
        turns = [[speed(llm, size, w, 100 * r) for w in (None, SCHEMA)] for r in range(ROUNDS)]
        free, constrained = map(statistics.median, zip(*turns, strict=True))
        ratios = sorted(b / a for a, b in turns)
        print(
            f"| {size} | {free:.0f} | {constrained:.0f} | {statistics.median(ratios):.2f} "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f}) |"
        )


if __name__ == "__main__":
    main()
