"""Races llama.cpp on a hybrid model and on a mixture of experts, both with random weights.

    python benchmarks/families.py --llama-cpp PATH --llama-server PATH --peer-python PATH

The checkpoints and their GGUF files are written once, and take 21 GB.
"""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import cyclopts
import huggingface_hub
import jax
import numpy as np
import results
from servers import Name
from speed import MODELS, SMALL, Peers

import jaxllm
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend

COMMON = {"dtype": "bfloat16", "rms_norm_eps": 1e-6, "max_position_embeddings": 40_960}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "rope_theta": 1e6}
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "vocab_size": 248_320,
        "tie_word_embeddings": True,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "mtp_num_hidden_layers": 0,
    },
    # Four of its 48 layers. The vocabulary is cut too, or the head would be most of the work.
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "vocab_size": 49_152,
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """It has SmolLM2's tokenizer."""
    rng = np.random.default_rng(0)
    cycle = (rng.standard_normal(1_000_003) / 50).astype(jax.numpy.bfloat16)

    def weight(path: Any, leaf: Any) -> Any:
        if leaf.ndim == 1:
            return np.ones(leaf.shape, cycle.dtype)
        # Large embeddings keep tokens apart, so that they go to different experts.
        size = 50 if "embed_tokens" in jax.tree_util.keystr(path) else 1
        return np.resize(np.roll(cycle * size, rng.integers(len(cycle))), leaf.shape)

    with tempfile.TemporaryDirectory() as empty:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(huggingface_hub.hf_hub_download(MODELS[SMALL], name), Path(empty, name))
        Path(empty, "config.json").write_text(json.dumps(COMMON | config))
        model = build_model(COMMON | config, XlaBackend())
        model = model.clone(folder=Path(empty), dtype="bfloat16")
        jaxllm.save(model, jax.tree.map_with_path(weight, model.param_shapes()), folder)


def measure(
    *,
    llama_cpp: Path,
    llama_server: Path,
    peer_python: Path,
    folder: Path = Path("build/families"),
    models: tuple[str, ...] = tuple(CONFIGS),
    workloads: tuple[Name, ...] = ("decode", "prefill", "chat"),
    rounds: int = 3,
) -> None:
    """`llama_cpp` is a checkout, whose converter runs in `peer_python`."""
    peers, rows = Peers(llama_server, folder, peer_python), []
    for name in models:
        if not (folder / name).exists():
            write_checkpoint(folder / name, CONFIGS[name])
        for kind in ("F16", "BF16"):
            if not (file := folder / f"{name}-{kind}.gguf").exists():
                command = [peer_python, llama_cpp / "convert_hf_to_gguf.py", folder / name]
                command += ["--no-mtp"] * ("mtp_num_hidden_layers" in CONFIGS[name])
                subprocess.run([*command, "--outtype", kind.lower(), "--outfile", file], check=True)
        for workload in workloads:
            rows += peers.race(workload, name, str(folder / name), rounds)
            print(results.table(rows), flush=True)


if __name__ == "__main__":
    cyclopts.run(measure)
