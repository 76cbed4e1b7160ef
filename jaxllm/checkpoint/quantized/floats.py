"""Matrices of 8-bit and 4-bit floats, as each tool packs them."""

import math
from typing import Any

import numpy as np

from jaxllm.checkpoint.quantized.tensor import Array, Arrays, Grid, QuantizedTensor
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.quantized import FORMATS, QuantFormat

EXPONENTS = "U8", "F8_E8M0"


class Float8(QuantizedTensor):
    """With a scale for the tensor, for each row or for each block. Every tool multiplies by it."""

    def describe(self) -> tuple[QuantFormat, Grid]:
        self.part("codes", ["F8_E4M3"], self.shape)
        stack, shape = self.shape[:-2], self.part("scales", [*FLOATS, *EXPONENTS]).shape
        counts = as_matrix(shape[len(stack) :]) if shape[: len(stack)] == stack else ()
        return FORMATS["FP8"], self.grid_of("scales", counts)

    def codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        codes = arrays["codes"][rows, columns].view(np.uint8)
        if (codes & 127).max() == 127:
            self.damaged("codes", "holds NaN")
        return codes

    def by_block(self, arrays: Arrays) -> dict[str, Array]:
        scales = arrays["scales"].reshape(as_matrix(arrays["scales"].shape))
        return {"scales": np.exp2(scales - 127.0) if scales.dtype == np.uint8 else scales}


class Float4(QuantizedTensor):
    """A byte has two neighbours, of which the first is in its low bits."""

    def check_codes(self) -> None:
        """gpt-oss gives each 32 features an axis."""
        *rows, columns = self.shape
        self.part("codes", ["U8"], (*rows, columns // 2), (*rows, columns // 32, 16))

    def codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        pairs = arrays["codes"].reshape(self.shape[-2], -1)
        return unpack_nibbles(pairs[rows, columns.start // 2 : columns.stop // 2])


class MxFloat4(Float4):
    """MXFP4 has a power of two for each 32 weights."""

    def describe(self) -> tuple[QuantFormat, Grid]:
        self.check_codes()
        self.part("scales", EXPONENTS, (*self.shape[:-1], -(-self.shape[-1] // 32)))
        return FORMATS["MXFP4"], Grid(1, 32)

    def by_block(self, arrays: Arrays) -> dict[str, Array]:
        return {"scales": arrays["scales"]}


class NvFloat4(Float4):
    """NVFP4 has an FP8 scale for each 16 weights, which is our factor, and one for the tensor.

    ModelOpt multiplies by the last, and compressed-tensors divides by it.
    """

    def describe(self) -> tuple[QuantFormat, Grid]:
        self.check_codes()
        self.part("scales", ["F8_E4M3"], (*self.shape[:-1], -(-self.shape[-1] // 16)))
        role = "divisor" if "divisor" in self.parts else "tensor scale"
        self.part(role, FLOATS, self.shape[:-2], (*self.shape[:-2], 1))
        return FORMATS["NVFP4"], Grid(*self.shape[-2:])

    def by_block(self, arrays: Arrays) -> dict[str, Array]:
        role = "divisor" if "divisor" in arrays else "tensor scale"
        value = arrays[role].astype(np.float32).reshape(1, 1)
        if not np.isfinite(value) or (role == "divisor" and value == 0):
            self.damaged(role, f"is {value.item()}")
        return {"scales": 1 / value if role == "divisor" else value}

    def factors(self, arrays: Arrays) -> Array:
        factors = arrays["scales"].view(np.int8)
        if (factors & 127).max() == 127:
            self.damaged("scales", "holds NaN")
        return factors


def as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The rows and columns of some scales. ModelOpt's blocks are [rows, 1, columns, 1]."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


def unpack_nibbles(pairs: Array) -> Array:
    """Gives each half of a byte its own, the low one first."""
    wide: Any = pairs.astype(np.uint16)
    codes: Array = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return codes
