"""The fused kernels under qemu, with each kind of multiplying instruction."""

import pytest

from tests.arm.emulator import PLAIN, WITH_MATRICES
from tests.ops import test_cpu_fusion
from tests.ops.test_cpu_fusion import (  # noqa: F401
    every_kind,
    test_rope_on_the_way_to_the_cache_has_the_bits_of_its_parts,
)


@pytest.fixture(params=[PLAIN, WITH_MATRICES])
def processor(request):
    return request.param


@every_kind
@pytest.mark.parametrize("live", [1, 13])
def test_fused_linear_layers_have_the_bits_of_their_parts(backend, kinds, live):
    test_cpu_fusion.test_fused_linear_layers_have_the_bits_of_their_parts(backend, kinds, live, 96)
