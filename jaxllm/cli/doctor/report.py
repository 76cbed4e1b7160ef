"""The lines that `jaxllm doctor` prints."""

import logging
import os
import platform
from collections.abc import Iterator
from importlib.metadata import entry_points, version
from logging.handlers import BufferingHandler

import jax
import psutil

from jaxllm import host
from jaxllm.checkpoint.opening import Checkpoint, with_backend
from jaxllm.cli.doctor import probes
from jaxllm.errors import first_line
from jaxllm.models.decoder import BLOCK_SIZE, Decoder
from jaxllm.models.families import build_model
from jaxllm.ops.memory import memory_stats
from jaxllm.ops.metal.select import describe_plugins
from jaxllm.ops.select import why_selected
from jaxllm.ops.self_check.check import TOLERANCE
from jaxllm.ops.self_check.trials import Trial, trials
from jaxllm.ops.xla import XlaBackend
from jaxllm.options import EngineOptions
from jaxllm.runner.memory import gigabytes

PACKAGES = "jaxllm", "jax", "jaxlib", "flax", "numpy", "tokenizers"
SETTINGS = "JAX_", "JAXLLM_", "XLA_", "ENABLE_PJRT", "METAL_", "CUDA_VISIBLE"
# With no model given, the shapes are those of a small mixture of experts, which uses every kernel.
EXAMPLE = {
    "model_type": "mixtral",
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


class Report:
    def __init__(self, model: str | None, backend: str, dtype: str) -> None:
        self._model, self._backend, self._dtype = model, backend, dtype
        self.faults: list[str] = []

    def lines(self) -> Iterator[str]:
        yield from _installation()
        model, notes = self._choose()
        backend = model.backend
        devices = jax.devices(backend.platform)
        reason = why_selected(backend, self._backend)
        yield _line("Backend", f"{backend.describe()}, because {reason}", *notes)
        seen = dict.fromkeys([*jax.devices(), *devices])
        yield _line("Devices", *(f"{d.platform}:{d.id} {d.device_kind}" for d in seen))
        yield _memory(model)
        with jax.default_device(devices[0]):
            pool = backend.memory.pool_description
            yield _line("Donation", f"{probes.donation()}; the cache {pool}")
            yield f"\nKernels in {model.dtype}. A time includes the call and the result's way back."
            for shape in model.attention_shapes(BLOCK_SIZE, model.dtype):
                yield f"  {'':52}{'error':>9}{'ms':>10}"
                yield from map(self._measure, trials(backend, shape))
            if not self.faults:
                rates = ", ".join(probes.throughput(backend, model.dtype))
                yield f"\nA large linear layer: {rates}"

    def _choose(self) -> tuple[Decoder, list[str]]:
        """Returns the model on its backend, and what was logged about backends passed over."""
        if self._model:
            model = Checkpoint.open(self._model, self._dtype, None, None, check_head=False).model
        else:
            dtype = "bfloat16" if self._dtype == "auto" else self._dtype
            model = build_model(EXAMPLE, XlaBackend()).clone(dtype=dtype)
        logger, notes = logging.getLogger("jaxllm"), BufferingHandler(1000)
        handlers, logger.handlers = logger.handlers, [notes]
        try:
            model = with_backend(model, self._backend, self._dtype == "auto")
        finally:
            logger.handlers = handlers
        return model, [record.getMessage() for record in notes.buffer]

    def _measure(self, trial: Trial) -> str:
        try:
            result = trial.run()
            error = trial.error(result) if trial.error else None
            time = probes.seconds(trial.run)
        except Exception as failure:  # whatever a compiler or a driver raises
            self.faults.append(trial.name)
            return f"  {trial.name:52}FAILED: {first_line(failure)}"
        wrong = error is not None and not error <= TOLERANCE
        self.faults += [trial.name] * wrong
        shown = "see next" if error is None else f"{error:.1e}"
        return f"  {trial.name:52}{shown:>9}{1000 * time:10.2f}{'  WRONG' * wrong}"


def _installation() -> Iterator[str]:
    plugins = sorted({entry.dist.name for entry in entry_points(group="jax_plugins") if entry.dist})
    yield _line("System", f"{platform.platform()}, {host.available_cores()} usable cores")
    versions = (f"{name} {version(name)}" for name in (*PACKAGES, *plugins))
    yield _line("Versions", ", ".join([f"Python {platform.python_version()}", *versions]))
    settings = sorted(name for name in os.environ if name.startswith(SETTINGS))
    secret = "KEY", "TOKEN", "SECRET"
    shown = [f"{n}={os.environ[n]}" for n in settings if not any(word in n for word in secret)]
    yield _line("Settings", *shown or ["none"])
    if metal := describe_plugins():
        yield _line("Metal", *metal)


def _memory(model: Decoder) -> str:
    backend, share = model.backend, EngineOptions().gpu_memory_utilization
    usable = backend.memory.usable_bytes(jax.local_devices(backend=backend.platform)[:1], share)
    total, free = psutil.virtual_memory().total, host.available_memory()
    lines = [f"{gigabytes(total)} of RAM, {gigabytes(free)} available"]
    if limit := memory_stats(jax.devices(backend.platform)[0]).get("bytes_limit"):
        lines.append(f"JAX may have {gigabytes(limit)} of the device's")
    return _line("Memory", *lines, f"the weights and the cache may take {gigabytes(usable)}")


def _line(label: str, *parts: str) -> str:
    return f"{label:10}" + f"\n{'':10}".join(parts)
