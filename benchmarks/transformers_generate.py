"""Times transformers' greedy `generate` with random weights, for the other benchmarks.

Its argument is JSON: a config, a list of (sequences, tokens in, tokens out), a device and a
type. It prints the seconds of each, the best of two runs.
"""

import json
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def seconds(model: torch.nn.Module, seqs: int, given: int, made: int) -> float:
    ids = torch.randint(model.config.vocab_size, (seqs, given), device=model.device)
    lengths = {"min_new_tokens": made, "max_new_tokens": made}
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).tolist()
    return time.perf_counter() - start


if __name__ == "__main__":
    fields, cases, device, dtype = json.loads(sys.argv[1])
    with torch.device(device):
        config = AutoConfig.for_model(**fields)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    print(json.dumps([min(seconds(model, *case) for _ in range(2)) for case in cases]))
