"""The checks of quantized weights under qemu, with each kind of multiplying instruction."""

import pytest

from tests.arm.emulator import PLAIN, WITH_DOT_PRODUCTS, WITH_MATRICES
from tests.ops.test_cpu_quantized import (  # noqa: F401
    test_a_row_has_the_same_bits_in_any_batch,
    test_each_activation_is_within_half_of_its_own_group_s_step,
    test_the_largest_pair_does_not_saturate,
    test_the_largest_products_neither_saturate_nor_wrap,
)
from tests.ops.test_quantized import (  # noqa: F401
    test_embed_reads_the_stored_values,
    test_experts,
    test_linear,
    test_one_call_takes_several_formats_and_floats,
    test_what_is_not_finite_shows_in_its_row_alone,
)


@pytest.fixture(params=[PLAIN, WITH_DOT_PRODUCTS, WITH_MATRICES])
def processor(request):
    return request.param


def test_the_best_instructions_that_the_processor_has_come_first(emulators):
    assert emulators(PLAIN).isas == ["neon", "portable"]
    assert emulators(WITH_DOT_PRODUCTS).isas == ["neon_dotprod", "neon", "portable"]
    assert emulators(WITH_MATRICES).isas[:3] == ["neon_bf16", "neon_i8mm", "neon_dotprod"]
