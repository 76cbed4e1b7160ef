import pytest

from jaxllm.cpu_kernels import library
from jaxllm.ops.select import select_backend
from tests.gpu.dialects import DIALECTS, with_dialect
from tests.helpers import ON_CARD, ON_METAL, ON_MOSAIC

# Those with an underscore add only dot-product or matrix instructions to another.
ISAS = [] if ON_CARD or ON_MOSAIC else [isa for isa in library.load().isas if "_" not in isa]
BACKENDS = DIALECTS if ON_CARD or ON_MOSAIC else ["xla", *ISAS]
if ON_METAL:
    BACKENDS = ["metal"]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """On a card each dialect of `pallas`. Elsewhere `xla`, and `cpu` with each instruction set."""
    return named_backend(request)


def named_backend(request):
    if request.param in DIALECTS:
        return with_dialect(request.param)
    if request.param not in ISAS:
        return select_backend(request.param)
    request.getfixturevalue("kernels").configure(request.param, 3)
    return select_backend("cpu")
