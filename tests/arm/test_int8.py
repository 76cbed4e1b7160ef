"""The int8 checks of tests/ops under qemu, with and without the dot-product instructions."""

import pytest

from tests.arm.emulator import PLAIN, WITH_DOT_PRODUCTS
from tests.ops.test_int8 import (  # noqa: F401
    test_a_row_has_the_same_right_bits_in_any_batch,
    test_each_activation_is_within_half_of_its_own_group_s_step,
    test_embed_reads_the_stored_values,
    test_linear_multiplies_activations_rounded_by_group,
    test_one_jitted_call_takes_int8_and_float_weights,
    test_the_largest_products_neither_saturate_nor_wrap,
    test_what_is_not_finite_shows_in_its_row_alone,
)


@pytest.fixture(params=[PLAIN, WITH_DOT_PRODUCTS])
def processor(request):
    return request.param


def test_dot_products_are_chosen_where_the_processor_has_them(emulators):
    assert emulators(PLAIN).isas == ["neon", "portable"]
    assert emulators(WITH_DOT_PRODUCTS).isas == ["neon_dotprod", "neon", "portable"]
