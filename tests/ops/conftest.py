import pytest

from jaxllm.cpu_kernels import library
from jaxllm.ops.select import select_backend


@pytest.fixture(params=["xla", *library.load().isas])
def backend(request, kernels):
    """`xla`, then `cpu` with each instruction set that this processor runs."""
    if request.param == "xla":
        return select_backend("xla")
    kernels.configure(request.param, 3)
    return select_backend("cpu")
