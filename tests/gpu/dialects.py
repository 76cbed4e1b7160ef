"""The `pallas` backend with one dialect's kernels, on a card or else in the interpreter."""

from dataclasses import replace

import pytest

from jaxllm.ops.gpu import select
from jaxllm.ops.gpu.backend import Kernels
from jaxllm.ops.select import select_backend
from tests.helpers import ON_CARD

# "mosaic_mma" is what every card but Hopper gets. A Hopper has those instructions too.
DIALECTS = ["mosaic", "mosaic_mma", "triton"]


def with_dialect(name, **changes):
    backend = replace(select_backend("pallas" if ON_CARD else "pallas-interpret"), **changes)
    dialect = name.removesuffix("_mma")
    if name == "mosaic_mma" and backend.gpu.capability == 90:
        backend = replace(backend, gpu=replace(backend.gpu, capability=80))
    lacks = {op: select.lack(backend, dialect, op) for op in Kernels._fields}
    if lacks["attention"]:
        pytest.skip(lacks["attention"])
    return replace(backend, kernels=Kernels(*("xla" if lack else dialect for lack in lacks.values())))
