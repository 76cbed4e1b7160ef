"""What only `cpu` does with quantized weights, on each instruction set: it rounds activations."""

from dataclasses import replace

import numpy as np
import pytest

from jaxllm.cpu_kernels import library
from jaxllm.ops.select import select_backend
from jaxllm.quantized import QuantizedWeight, to_planes
from tests.ops.test_dense import assert_rows, normal
from tests.ops.test_quantized import every_format, exact
from tests.quantized_weights import KINDS, quantized, values_of


@pytest.fixture(params=library.load().isas)
def backend(request, kernels):
    kernels.configure(request.param, 3)
    return select_backend("cpu")


def of_codes(name, codes):
    """A weight whose scales and factors are all 1, and which has no floors or zero points."""
    format = KINDS[name]
    like = QuantizedWeight.abstract(format, codes.shape, "float32")
    fills = {"scales": 127 if format.scale_dtype == "uint8" else 1}
    fills |= {"factors": 0x38 if format.is_float else 1}
    fills |= {"floor_scales": 0, "floors": 0, "zero_points": 0}
    present = {key: array for key in fills if (array := getattr(like, key)) is not None}
    arrays = {key: np.full(array.shape, fills[key], array.dtype) for key, array in present.items()}
    return replace(like, planes=to_planes(np.uint8(codes), format), **arrays)


def of_integers(name, values):
    return of_codes(name, values + KINDS[name].zero)


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K"])
def test_each_activation_is_within_half_of_its_own_group_s_step(backend, kernels, name):
    x = normal(9, 256) * np.float32([1e-30, 1, 0, 1e30, 1e-3, 1, 1, 1]).repeat(32)
    sizes = abs(x)
    if name == "Q8_0" and kernels.isa in ("avx2", "avx512"):  # where a pair's products saturate
        sizes[:, ::2] = np.maximum(sizes[:, ::2], abs(x[:, ::2] + x[:, 1::2]))
    steps = (sizes.reshape(9, 8, 32).max(axis=2) / 127).repeat(32, 1)
    (result,) = backend.linear(x, [of_integers(name, np.eye(256))], np.int32(9))
    assert (abs(np.asarray(result, float) - x) <= steps * 0.52).all()


@every_format
def test_the_largest_products_neither_saturate_nor_wrap(backend, name):
    values = values_of(KINDS[name])
    patterns = (np.arange(16)[:, None] >> np.arange(256) % 4 & 1).astype(bool)
    codes = np.where(patterns, np.nanargmin(values), np.nanargmax(values))
    x = np.where(patterns, -127, 127)
    (result,) = backend.linear(np.float32(x), [of_codes(name, codes)], np.int32(16))
    expected = x @ values[codes].T
    # With codes of 8 bits, each of a pair that counts together is 63.5 steps and may become 64.
    is_paired = name in ("Q8_0", "INT8", "IQ4_NL", "IQ4_XS")
    tolerance = abs(expected).max() * (1 / 126 if is_paired else 1e-6)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["IQ4_NL", "IQ4_XS"])
def test_a_table_s_longest_chain_ends_within_16_bits(backend, name):
    """The eight sizes of one sum add up to 254, and each is then rounded up."""
    sizes = np.zeros((16, 16), np.float32)
    sizes[:, [0, 1, 4, 5, 8, 9, 12, 13]] = [31.5] * 7 + [33.5]
    x, codes = np.float32([[1], [-1]]) * sizes.ravel(), np.uint8([[0] * 256, [15] * 256])
    (result,) = backend.linear(x, [of_codes(name, codes)], np.int32(2))
    np.testing.assert_allclose(result, x @ values_of(KINDS[name])[codes].T, rtol=258 / 254 - 0.999)


def test_the_largest_pair_does_not_saturate(backend):
    x, weight = np.float32([[63.5] * 32, [-63.5] * 32]), of_integers("Q8_0", np.full((1, 32), 127))
    (result,) = backend.linear(x, [weight], np.int32(2))
    steps = np.asarray(result, float)[:, 0] / (32 * 127)
    assert any(np.allclose(steps, [size, -size], rtol=1e-6) for size in (63, 63.5, 64))


@pytest.mark.slow_cases("*", but=["*Q4_K", "*FP8"])
@every_format
def test_many_rows_and_features(backend, name):
    """In several tiles and row blocks."""
    x, (weight, matrix) = exact(101, 8200, name), quantized(name, 70, 8200)
    (result,) = backend.linear(x, [weight], np.int32(100))
    assert_rows(result, x @ matrix.T, 100)


@pytest.mark.slow_cases("portable-*", "amx_twin-*", but=["*Q4_K", "*Q2_K", "*FP8"])
@every_format
def test_a_row_has_the_same_bits_in_any_batch(backend, kernels, name):
    x, bias = normal(60, 300), normal(130)
    weight = backend.prepare(quantized(name, 130, 300)[0])
    kernels.configure(kernels.isa, 1)
    (whole,) = backend.linear(x, [weight], np.int32(60), [bias])
    for live in (0, 1, 2, 4, 7, 48, 49):
        kernels.configure(kernels.isa, 1 + live % 4)
        part = np.asarray(backend.linear(np.roll(x, live, 0), [weight], np.int32(live), [bias])[0])
        np.testing.assert_array_equal(part[:live], np.asarray(whole)[60 - live :])
        assert not part[live:].any()


def test_what_the_kernels_would_misread_is_refused():
    weight, _ = quantized("Q8_0", 4, 33)
    for scales in (weight.scales.astype(np.float32), weight.scales[:, :1]):
        with pytest.raises(ValueError, match=r"expected \['uint8\[4, 64\]', 'float16\[4, 2\]'\]"):
            select_backend("cpu").prepare(replace(weight, scales=scales))
