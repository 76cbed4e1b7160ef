"""Runs a backend's operations once, on a model's own shapes, before it is trusted to serve."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxllm.errors import first_line
from jaxllm.ops.backend import AttentionShape, Backend
from jaxllm.ops.self_check.trials import trials

TOLERANCE = 1e-4
PATIENCE = 300  # seconds that a child process may take
MARK = "jaxllm self-check: "  # marks the child's own lines, since plugins print too
DONE = "done "


def find_fault(
    backend: Backend,
    shape: AttentionShape,
    announce: Callable[[str], None] = lambda _: None,
    only: str | None = None,
) -> str | None:
    """Says what went wrong, if anything. `announce` gets each trial's name before it runs."""
    for name, run, error_of in trials(backend, shape, only):
        announce(name)
        try:
            result = run()
            error = error_of(result) if error_of else 0
        except Exception as failure:  # whatever a compiler or a driver raises
            return f"its self-check failed in {name}: {first_line(failure)}"
        if not error <= TOLERANCE:
            outcome = "gave NaN" if np.isnan(error) else f"was off by {error:.2g}"
            return f"in its self-check, {name} {outcome}"
    return None


def find_fault_apart(backend: Backend, shapes: Collection[AttentionShape]) -> str | None:
    """Runs `find_fault` in a child process, so that a plugin cannot crash or hang this one."""
    command = [sys.executable, "-P", "-m", __name__]
    platforms = {"JAX_PLATFORMS": backend.platform}
    work = pickle.dumps((backend, list(shapes)))
    try:
        child = subprocess.run(
            command, input=work, capture_output=True, env=os.environ | platforms, timeout=PATIENCE
        )
    except subprocess.TimeoutExpired as late:
        return f"its self-check was still in {_latest(late.stdout)} after {PATIENCE} seconds"
    if (latest := _latest(child.stdout)).startswith(DONE):
        return latest.removeprefix(DONE) or None
    how = signal.strsignal(-child.returncode) if child.returncode < 0 else None
    said = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"its self-check crashed in {latest}", *filter(None, [how]), *said])


def _latest(output: bytes | None) -> str:
    lines = (output or b"").decode(errors="replace").split("\n")
    return next((line.split(MARK)[1] for line in lines[::-1] if MARK in line), "JAX's start")


def _announce(text: str) -> None:
    print(MARK + text, flush=True)


def _be_the_child() -> None:
    backend, shapes = pickle.load(sys.stdin.buffer)
    jax.devices()
    # Like a server's steps, the trials run on another thread than the one that started JAX.
    with ThreadPoolExecutor(1) as thread:
        faults = (thread.submit(find_fault, backend, one, _announce).result() for one in shapes)
        _announce(DONE + next(filter(None, faults), ""))


if __name__ == "__main__":
    _be_the_child()
