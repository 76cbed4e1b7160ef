"""Chooses the backend for this machine and this model, and says why when it is not the best."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import jax

from jaxllm.cpu_kernels.library import KernelsUnavailableError
from jaxllm.errors import JaxllmError, first_line
from jaxllm.ops.backend import AttentionShape, Backend
from jaxllm.ops.cpu.backend import CpuBackend
from jaxllm.ops.metal import select as apple
from jaxllm.ops.self_check.check import find_fault
from jaxllm.ops.xla import XlaBackend

log = logging.getLogger(__name__)

NAMES = ("auto", "cpu", "pallas", "pallas-interpret", "metal", "xla")
GROUP = "jaxllm.backends"  # each entry point maps a JAX device to a Backend, or to None
NVIDIA_DRIVER = Path("/dev/nvidiactl")
CUDA_HINT = 'jax has no CUDA plugin; install one with: pip install "jax[cuda13]"'
REASONS = {
    "cpu": "no accelerator is in use",
    "pallas": "the device is an NVIDIA GPU, and the kernels passed their self-check",
    "metal": "a Metal plugin fits this Mac, and passed its self-check",
    "xla": "no other backend runs on this device",
}


def select_backend(
    name: str = "auto", shapes: Collection[AttentionShape] = (), batch_invariant: bool = False
) -> Backend:
    """Returns the backend called `name`, or for "auto" the fastest on JAX's default device.

    An accelerator's backend must first have kernels for `shapes`, and pass its self-check on them.
    If it does not, "auto" goes on to the next, and any other name is refused.
    """
    names = [*NAMES, *(entry.name for entry in entry_points(group=GROUP))]
    if name not in names:
        raise JaxllmError(f"--backend is {name!r}; it must be one of {', '.join(names)}")
    backend = apple.start_metal(name, shapes) or _first_working(name, shapes, batch_invariant)
    if batch_invariant and not backend.batch_invariant:
        raise JaxllmError(f"--batch-invariant needs cpu or pallas, not {backend.describe()}")
    return backend


def _first_working(name: str, shapes: Collection[AttentionShape], batch_invariant: bool) -> Backend:
    if name == "cpu":
        return _on_cpu(required=True)
    if name == "pallas-interpret":
        _gpu().prepare_to_interpret()
    device = jax.local_devices()[0]
    if device.platform in apple.PLATFORMS:  # only `metal` may use such a device
        device = jax.local_devices(backend="cpu")[0]
    if name == "xla" and device.platform == "cpu":
        return XlaBackend()

    for backend, fault in _candidates(name, device, shapes, batch_invariant):
        if not fault:
            return backend
        if name != "auto" or batch_invariant:
            option = "--batch-invariant" if name == "auto" else f"--backend {name}"
            raise JaxllmError(f"{option} is unavailable: {fault}")
        log.warning("Not using the backend %s: %s", backend.describe(), fault)
    if device.platform != "cpu":
        log.warning("No backend works on the %s, so the model runs on the CPU", device.device_kind)
    elif _has_nvidia_driver() and _lacks_cuda_plugin():
        log.warning("Running on the CPU although there is an NVIDIA GPU: %s", CUDA_HINT)
    return _on_cpu(required=False)


def select_with_dtype(
    name: str,
    dtype: str,
    fits_float16: bool,
    shapes: Callable[[str], Collection[AttentionShape]],
    batch_invariant: bool = False,
) -> tuple[Backend, str]:
    """Like `select_backend`, but also replaces a type that the device lacks or the model overflows.

    `shapes` gives the model's attention shapes for a type of weights.
    """
    plugin = apple.expected_plugin(name)
    if plugin and not plugin.bfloat16 and dtype != "float32":
        substitute = "float16" if fits_float16 else "float32"
        backend = select_backend(name, shapes(substitute), batch_invariant)
        return backend, substitute if backend.name == "metal" else dtype
    backend = select_backend(name, shapes(dtype), batch_invariant)
    if dtype == "float16" and not fits_float16 and (wide := backend.wide_range_dtype()) != dtype:
        return select_backend(name, shapes(wide), batch_invariant), wide
    return backend, dtype


def why_selected(backend: Backend, name: str) -> str:
    """Why `select_backend(name)` gave this backend, in words that follow "because"."""
    if backend.name == name:
        return "it was asked for"
    return REASONS.get(backend.name, "its package offers it")


def _candidates(
    name: str, device: Any, shapes: Collection[AttentionShape], batch_invariant: bool
) -> Iterator[tuple[Backend, str | None]]:
    """Yields the backends for the device, the best first, each with the reason against it."""

    def checked(backend: Backend) -> tuple[Backend, str | None]:
        reasons = (backend.unsupported_reason(one) or find_fault(backend, one) for one in shapes)
        return backend, next(filter(None, reasons), None)

    if name == "pallas" and not _is_nvidia(device):
        way_out = CUDA_HINT if _lacks_cuda_plugin() else "pallas-interpret needs none"
        raise JaxllmError(
            f"--backend pallas needs an NVIDIA GPU, and JAX has found none: {way_out}"
        )
    for entry in entry_points(group=GROUP):
        if name in ("auto", entry.name):
            yield from map(checked, _registered(entry, device, required=name != "auto"))
    if name == "pallas-interpret" or (name != "xla" and _is_nvidia(device)):
        own = None if name == "pallas-interpret" else device
        yield _gpu().select_kernels(own, shapes, batch_invariant)
    if device.platform != "cpu":
        yield checked(XlaBackend(device.platform))


def _registered(entry: EntryPoint, device: Any, required: bool) -> list[Backend]:
    try:
        backend = entry.load()(device)
    except Exception as error:  # another package's fault must not stop the built-in backends
        reason = f"{entry.value} failed: {first_line(error)}"
        if not required:
            log.warning("Not using the backend %s: %s", entry.name, reason)
    else:
        if backend is not None:
            return [backend]
        reason = f"it does not run on the device {device.device_kind}"
    if required:
        raise JaxllmError(f"--backend {entry.name} is unavailable: {reason}")
    return []


def _on_cpu(required: bool) -> Backend:
    try:
        jax.devices("cpu")
    except RuntimeError:
        raise JaxllmError("JAX_PLATFORMS leaves out the CPU; unset it, or add cpu to it") from None
    try:
        return CpuBackend.load()
    except KernelsUnavailableError as error:
        if required:
            raise JaxllmError(f"--backend cpu is unavailable: {error}") from None
        log.warning("Using the much slower xla backend: %s", error)
        return XlaBackend()


def _gpu() -> Any:
    from jaxllm.ops.gpu import select  # a CPU need not import Pallas

    return select


def _is_nvidia(device: Any) -> bool:
    # AMD's GPUs are on the platform "gpu" too, with capabilities such as gfx942.
    capability = str(getattr(device, "compute_capability", ""))
    return bool(device.platform == "gpu" and capability[:1].isdigit())


def _has_nvidia_driver() -> bool:
    return NVIDIA_DRIVER.exists() or shutil.which("nvidia-smi") is not None


def _lacks_cuda_plugin() -> bool:
    return not any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))
