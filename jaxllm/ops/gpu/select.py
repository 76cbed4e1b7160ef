"""Chooses a kernel for each operation: the fastest that covers the model and passes its trials."""

import functools
import logging
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
from jax._src import xla_bridge

from jaxllm import host
from jaxllm.errors import JaxllmError
from jaxllm.ops.backend import AttentionShape
from jaxllm.ops.gpu.backend import DialectName, Kernels, PallasBackend
from jaxllm.ops.self_check.check import find_fault
from jaxllm.pallas_kernels.gpu_info import GpuInfo

log = logging.getLogger(__name__)

OLDEST_MOSAIC, OLDEST_INTERPRETER = (0, 11, 2), (0, 12, 2)  # versions of jax
# Of XLA's CPU threads, a kernel may block one, and so may each warpgroup that waits for another.
INTERPRETER_THREADS = 4
PRETENDED = GpuInfo(90, 8)  # for the interpreter: so few cores that short inputs take every path


def prepare_to_interpret() -> None:
    """Has JAX start with enough threads for Mosaic's interpreter, if it has yet to start."""
    if not xla_bridge.backends_are_initialized():
        os.environ.setdefault("PJRT_NPROC", str(max(host.available_cores(), INTERPRETER_THREADS)))


def select_kernels(
    device: Any, shapes: Collection[AttentionShape], batch_invariant: bool
) -> tuple[PallasBackend, str | None]:
    """Returns the backend, and why it cannot serve if it cannot. With no device it interprets."""
    platform, gpu = "cpu", PRETENDED
    if device is not None:
        platform = device.platform
        gpu = GpuInfo(int(device.compute_capability.replace(".", "")), device.core_count)
    backend = PallasBackend(platform, gpu=gpu, batch_invariant=batch_invariant, kernels=Kernels())
    orders = {operation: _order(backend, operation) for operation in Kernels._fields}

    # A trial is mostly compiling, so they run side by side. The interpreter takes one at a time.
    with ThreadPoolExecutor(1 if backend.interpret else len(orders) + 1) as pool:
        jobs = [pool.submit(_choose, backend, *pair, shapes) for pair in orders.items()]
        others = functools.partial(find_fault, backend, only="others")
        faults = pool.map(others, _shapes_to_try("others", shapes))
        chosen, reasons = zip(*(job.result() for job in jobs), strict=True)
        fault = next(filter(None, faults), None)

    backend = replace(backend, kernels=Kernels(*(dialect or "xla" for dialect in chosen)))
    for operation, dialect, own in zip(orders, chosen, reasons, strict=True):
        if dialect is None:
            fault = fault or f"no kernel for {operation} can be used: {'; '.join(own)}"
    if backend.kernels == Kernels():
        fault = fault or f"none of its kernels can be used: {'; '.join(reasons[0])}"
    return backend, fault


def _order(backend: PallasBackend, operation: str) -> list[DialectName]:
    """The dialects to try in turn. Triton leads, since no card has shown Mosaic to be as fast."""
    named = os.environ.get("JAXLLM_GPU_KERNEL") or None
    if named not in (None, "triton", "mosaic"):
        raise JaxllmError(f"JAXLLM_GPU_KERNEL is {named!r}; it must be triton or mosaic")
    if backend.batch_invariant:  # the portable routing adds in one order too
        choices: dict[str, list[DialectName]] = {"routing": ["xla"], "float8": ["mosaic", "xla"]}
        return choices.get(operation, ["mosaic"])
    if named:
        return ["mosaic" if named == "mosaic" else "triton", "xla"]
    # XLA does these well. Mosaic's save launches if the whole layer is Mosaic's, as on a Hopper.
    is_lean = backend.gpu.capability == 90 and lack(backend, "triton", "attention")
    if operation in ("matmul", "norm") and not is_lean:
        return ["xla"]
    return ["triton", "mosaic", "xla"]


def _choose(
    backend: PallasBackend,
    operation: str,
    order: list[DialectName],
    shapes: Collection[AttentionShape],
) -> tuple[DialectName | None, list[str]]:
    """Returns the first dialect that works, and the reason against each of those before it."""
    reasons: list[str] = []
    for dialect in order:
        reason = lack(backend, dialect, operation)
        if reason is None:  # from here on, a user may wonder why the kernel is not used
            alone = replace(backend, kernels=Kernels(**{operation: dialect}))
            announce = functools.partial(log.debug, "Trying the %s kernel: %s", dialect)
            found = (
                lack(backend, dialect, operation, shape)
                or find_fault(alone, shape, announce, operation)
                for shape in _shapes_to_try(operation, shapes)
            )
            if (reason := next(filter(None, found), None)) is None:
                return dialect, reasons
            log.warning("Not using the %s kernel for %s: %s", dialect, operation, reason)
        reasons.append(f"{dialect}: {reason}")
    return None, reasons


def _shapes_to_try(operation: str, shapes: Collection[AttentionShape]) -> list[AttentionShape]:
    """The shapes of one model differ only in what attention and the cache see."""
    return list(shapes) if operation in ("attention", "cache") else list(shapes)[:1]


def lack(
    backend: PallasBackend,
    dialect: DialectName,
    operation: str,
    shape: AttentionShape | None = None,
) -> str | None:
    """Why the dialect has no kernel for the operation, or none for this shape, if that is so."""
    if dialect == "xla":
        return None
    oldest = OLDEST_INTERPRETER if backend.interpret else OLDEST_MOSAIC
    if dialect == "mosaic" and jax.__version_info__ < oldest:
        return f"it needs jax {'.'.join(map(str, oldest))} or later, not {jax.__version__}"
    if dialect == "mosaic" and backend.interpret:
        threads = int(os.environ.get("PJRT_NPROC") or host.available_cores())
        if max(threads, jax.local_device_count("cpu")) < INTERPRETER_THREADS:
            return f"its interpreter would hang; start with PJRT_NPROC={INTERPRETER_THREADS}"
    return backend.dialect(dialect).lacks(operation, shape)
