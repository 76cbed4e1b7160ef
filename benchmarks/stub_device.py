"""An engine whose model costs nothing, for measuring the host's work alone."""

import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from jaxllm import LLM
from jaxllm.engine.engine import Engine
from jaxllm.request.output import Delta
from jaxllm.runner import head
from jaxllm.runner.runner import Runner
from jaxllm.scheduler.kv.block_pool import BlockPool
from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.scheduler import Scheduler


def stub_engine(model: str, layers: int, seqs: int) -> Engine:
    """An engine with the first layers of a model, and with stubs for its programs."""
    wanted = ["*.json", "*.jinja", "*.safetensors"]
    source = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted)
    )
    config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": layers}
    tensors = {
        name: tensor
        for file in source.glob("*.safetensors")
        for name, tensor in load_file(file).items()
        if all(int(part) < layers for part in name.split(".") if part.isdigit())
    }
    with tempfile.TemporaryDirectory() as name:
        for file in (*source.glob("*_config.json"), *source.glob("*.jinja")):
            shutil.copy(file, name)
        shutil.copy(source / "tokenizer.json", name)
        Path(name, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(name, "model.safetensors"))
        engine = LLM(name, max_num_seqs=seqs, speculative_tokens=0)._engine
        engine.requests.prepare()
    _stub_programs(engine.runner)
    return engine


def _stub_programs(runner: Runner) -> None:
    """Replaces the model by programs that only make up tokens.

    JAX launches them with all the real arguments, so a launch costs the host what it always does.
    """
    vocab_size = runner.model.config.vocab_size

    def forward(weights: Any, state: Any, packed: jax.Array) -> Any:
        seqs, fields = runner.sizes.max_num_seqs, len(head.FIELDS)
        sent = packed[-(seqs + 1) * fields : -fields]  # the head's records, in a full batch
        if sent.size == state.records.size:
            state = state._replace(records=sent.reshape(seqs, fields))
        return state, jnp.ones(seqs, bool)

    def draw(variables: Any, hidden: Any, history: Any, edits: Any, *sent: Any) -> Any:
        records = sent[0][: len(sent[1])]
        row, position = (records[:, head.FIELDS.index(name)] for name in ("row", "position"))
        tokens = (7919 * position + 104_729 * row) % vocab_size
        return history, jnp.stack([tokens, jnp.zeros_like(tokens)], axis=1)

    stubs = dict.fromkeys(head.HEADS, jax.jit(draw, donate_argnums=2, keep_unused=True))
    stubs["forward"] = jax.jit(forward, donate_argnums=1, keep_unused=True)
    runner.compiled |= {key: stubs[key[0]] for key in runner.compiled if key[0] in stubs}


def roomy_scheduler(runner: Runner) -> Scheduler:
    """Its pool has room for every row's longest context, and exists only in its own books."""
    sizes = runner.sizes
    cache = CacheManager(sizes.layout, [BlockPool(sizes.max_num_seqs * sizes.max_blocks)])
    return Scheduler(cache, sizes.max_num_seqs, sizes.max_num_batched_tokens)


@dataclass
class Clocks:
    """The times, in seconds, at which a step's results were ready."""

    num_generated: int  # tokens, before that step
    wall: float
    process: float  # CPU time of all threads, in the kernel too
    engine: float  # CPU time of the engine's thread


class PacedEngine(Engine):
    """Gets each step's results when a device that takes `step_seconds` for one would have them."""

    def __init__(self, engine: Engine, step_seconds: float) -> None:
        runner = engine.runner
        super().__init__(engine.requests, roomy_scheduler(runner), runner, run_ahead=True)
        self.clocks: list[Clocks] = []
        self._step_seconds = step_seconds
        self._ends: list[float] = []  # of the pending steps

    def launch(self) -> None:
        super().launch()
        while len(self._ends) < len(self._pending):
            self._ends.append(max([time.monotonic(), *self._ends]) + self._step_seconds)

    def collect(self) -> list[Delta]:
        if self._ends:
            time.sleep(max(self._ends.pop(0) - time.monotonic(), 0))
            now = time.monotonic(), time.process_time(), time.thread_time()
            self.clocks.append(Clocks(self.stats.generated_tokens, *now))
        return super().collect()
