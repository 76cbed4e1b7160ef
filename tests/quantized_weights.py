"""Random quantized weights in every format, with the float64 matrices that they stand for."""

from dataclasses import replace

import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

from jaxllm.cpu_kernels import packing
from jaxllm.quantized import FORMATS, QuantizedWeight, to_planes

# One format for each of the kernels' inner loops, and for each type of scale and size of block.
KINDS = {name: FORMATS[name] for name in [*packing.COMPILED, "FP8"]} | {
    "INT4": FORMATS["INT4"],
    "INT4-bfloat16": replace(FORMATS["INT4"], has_zero_points=False, scale_dtype="bfloat16"),
    "INT4-float32": replace(FORMATS["INT4"], block=64, scale_dtype="float32"),
    "FP8-32": replace(FORMATS["FP8"], block=32),
}


def values_of(format):
    """Each code's value, by ml_dtypes for the floats."""
    codes = np.arange(2**format.bits, dtype=np.uint8)
    if format.is_float:
        return codes.view(float8_e4m3fn if format.bits == 8 else float4_e2m1fn).astype(float)
    return np.array(format.table or codes, float) - format.zero


def quantized(name, *shape, dtype="float32", reordered=False):
    """A weight of random codes and scales, and the float64 matrix that it stands for."""
    format, rng = (
        replace((FORMATS | KINDS)[name], is_reordered=reordered),
        np.random.default_rng(shape),
    )
    like, values = QuantizedWeight.abstract(format, shape, dtype), values_of(format)
    padded = like.scales.shape[-1] * format.block
    codes = rng.choice(np.flatnonzero(np.isfinite(values)), (*shape[:-1], padded)).astype(np.uint8)

    def draw_scales(size):  # of both signs, and some subnormal
        scales = rng.standard_normal(like.scales.shape) * size / shape[-1] ** 0.5
        return scales.astype(like.scales.dtype)

    def spread(array):
        return array.astype(float).repeat(padded // array.shape[-1], -1)

    own = {"scales": draw_scales(1 / np.nanmax(abs(values)) / (64 if format.run else 1))}
    scales, matrix = spread(own["scales"]), values[codes]
    if format.scale_dtype == "uint8":
        own["scales"] = rng.integers(115, 121, like.scales.shape, np.uint8)
        scales = 2 ** (spread(own["scales"]) - 127)
    if format.run:
        limits = (0, 110) if format.is_float else (0, 64) if format.has_floors else (-128, 128)
        own["factors"] = rng.integers(*limits, like.factors.shape, np.int8)
        scales *= spread(own["factors"].view(float8_e4m3fn if format.is_float else np.int8))
    if format.has_zero_points:
        own["zero_points"] = rng.integers(-format.zero, format.zero, like.scales.shape, np.int8)
        matrix -= spread(own["zero_points"])
    matrix *= scales.astype(np.float32)
    if format.has_floors:
        own["floor_scales"] = draw_scales(1 / 64)
        own["floors"] = rng.integers(0, 64, like.floors.shape, np.int8) if format.run else None
        matrix -= spread(own["floor_scales"]) * (spread(own["floors"]) if format.run else 1)
    matrix = matrix[..., : shape[-1]]
    if reordered:
        own["order"] = rng.random(like.order.shape).argsort().astype(np.int32)
        np.put_along_axis(matrix, own["order"], matrix.copy(), axis=-1)
    return replace(like, planes=to_planes(codes, format), **own), matrix
