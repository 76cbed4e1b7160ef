import pytest

from jaxllm.cpu_kernels import library
from jaxllm.ops.select import select_backend

ISAS = library.load().isas
BACKENDS = ["xla", *ISAS]


@pytest.fixture(params=BACKENDS)
def backend(request, kernels):
    """`xla`, then `cpu` with each instruction set that this processor runs."""
    if request.param not in ISAS:
        return select_backend(request.param)
    kernels.configure(request.param, 3)
    return select_backend("cpu")
