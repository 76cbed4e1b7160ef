"""The `pallas` backend with one dialect's kernels, on a card or else in the interpreter."""

from dataclasses import replace

import pytest

from jaxllm.ops.gpu import select
from jaxllm.ops.gpu.backend import Kernels
from jaxllm.ops.select import select_backend
from tests.helpers import ON_CARD

# "mosaic_mma" is what every card but Hopper gets. A Hopper has those instructions too.
MOSAIC = ["mosaic", "mosaic_mma"]
DIALECTS = [*MOSAIC, "triton"] if ON_CARD else MOSAIC


def kernels_of(backend, dialect):
    """The backend with every kernel that the dialect has."""
    names = ("xla" if select.lack(backend, dialect, op) else dialect for op in Kernels._fields)
    return replace(backend, kernels=Kernels(*names))


def with_dialect(name):
    backend, dialect = select_backend("pallas" if ON_CARD else "pallas-interpret"), name[:6]
    if name == "mosaic_mma" and backend.gpu.capability == 90:
        backend = replace(backend, gpu=replace(backend.gpu, capability=80))
    if reason := select.lack(backend, dialect, "attention"):
        (pytest.skip if ON_CARD else pytest.fail)(reason)
    return kernels_of(backend, dialect)
