"""Matrices of integers, as compressed-tensors, GPTQ and AWQ pack them.

Each stands for `scale * (code - zero point)`. Codes of odd sizes are held in four or eight bits.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm.checkpoint.quantized.floats import as_matrix, unpack_nibbles
from jaxllm.checkpoint.quantized.tensor import Array, Arrays, Grid, QuantizedTensor
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.quantized import FORMATS, GROUP, QuantFormat

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight rows is


class Integers(QuantizedTensor):
    @property
    def bits(self) -> int:
        raise NotImplementedError

    def unsigned_codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        """Returns codes of which the middle one stands for 0."""
        raise NotImplementedError

    def codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        assert self.layout
        codes, shift = self.unsigned_codes(arrays, rows, columns), self.layout.zero - self.middle
        return codes + np.uint8(shift) if shift else codes

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def choose_format(self, grid: Grid, has_act_order: bool) -> QuantFormat:
        """Only the kernels for zero points take float32 scales, so those get zero points of 0."""
        dtype: Any = FLOATS[self.part("scales", FLOATS).dtype]
        if "groups" in self.parts:
            self.part("groups", ["I32", "I64"], self.shape[-1:])
        return replace(
            FORMATS["INT4" if self.bits <= 4 else "INT8"],
            scale_dtype=dtype,
            has_zero_points="zero points" in self.parts or dtype == "float32",
            is_reordered=has_act_order and "groups" in self.parts and grid.columns < self.shape[-1],
        )

    def bits_for(self, words: Any) -> int:
        """The size of a code, among those that the config names, if a row has these words."""
        fitting = (n for n in self.scheme.bits if words == (num_words(self.shape[-1], n),))
        return max(fitting, default=max(self.scheme.bits, default=4))


class Compressed(Integers):
    """compressed-tensors has int8 codes, or unsigned ones that are packed along each row."""

    @property
    def bits(self) -> int:
        codes = self.parts["codes"]
        return 8 if codes.dtype == "I8" else self.bits_for(codes.shape[-1:])

    def describe(self) -> tuple[QuantFormat, Grid]:
        *rows, columns = self.shape
        is_packed = self.part("codes", ["I32", "I8"]).dtype == "I32"
        self.part(
            "codes", ["I32", "I8"], (*rows, num_words(columns, self.bits) if is_packed else columns)
        )
        shape = self.part("scales", FLOATS).shape
        grid = self.grid_of("scales", as_matrix(shape) if len(rows) == 1 else ())
        if (zero_points := self.parts.get("zero points")) and zero_points.dtype == "I32":
            self.part("zero points", ["I32"], (num_words(rows[0], self.bits), *shape[1:]))
        elif zero_points or self.scheme.is_asymmetric:
            self.part("zero points", ["I8"], shape)
        return self.choose_format(grid, has_act_order=True), grid

    def unsigned_codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        if (codes := arrays["codes"]).dtype == np.int8:
            return codes[rows, columns].view(np.uint8) ^ np.uint8(128)
        return unpack(codes[rows], self.bits, columns)

    def by_block(self, arrays: Arrays) -> dict[str, Array]:
        scales = arrays["scales"].reshape(as_matrix(arrays["scales"].shape))
        if (stored := arrays.get("zero points")) is None:
            return {"scales": scales}
        if stored.dtype == np.int32:  # these are packed along each column
            stored = unpack(stored.T, self.bits, slice(0, len(scales))).T - np.int16(self.middle)
        return {"scales": scales, "zero_points": stored.reshape(scales.shape)}


class Gptq(Integers):
    """Everything is transposed. Codes are packed along inputs, and zero points along outputs."""

    @property
    def bits(self) -> int:
        return self.bits_for(self.parts["codes"].shape[:1])

    def codes_shape(self) -> tuple[int, ...]:
        return num_words(self.shape[-1], self.bits), *self.shape[:-1]

    def describe(self) -> tuple[QuantFormat, Grid]:
        self.part("codes", ["I32"], self.codes_shape())
        shape = self.part("scales", FLOATS).shape
        grid = self.grid_of("scales", shape[::-1])
        self.part("zero points", ["I32"], (shape[0], num_words(shape[1], self.bits)))
        if self.scheme.has_act_order and grid.columns < self.shape[-1]:
            self.part("groups", ["I32", "I64"])
        return self.choose_format(grid, self.scheme.has_act_order), grid

    def unsigned_codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        return unpack(arrays["codes"][:, rows].T, self.bits, columns)

    def by_block(self, arrays: Arrays) -> dict[str, Array]:
        scales = arrays["scales"].T
        zero_points = self.zero_points(arrays["zero points"], slice(0, len(scales)))
        return {"scales": scales, "zero_points": zero_points.T - np.int16(self.middle)}

    def zero_points(self, words: Array, rows: slice) -> Array:
        if not self.scheme.lowers_zero_points:
            return unpack(words, self.bits, rows)
        if 32 % self.bits:
            raised: Array = (unpack(words, self.bits, rows) + 1) % (1 << self.bits)
            return raised
        # GPTQModel lowers a whole word at once, so that a zero point of 0 borrows from the next.
        ones = np.uint32((2**32 - 1) // ((1 << self.bits) - 1))
        return unpack(words.view(np.uint32) + ones, self.bits, rows)


class Awq(Gptq):
    """Like GPTQ, but codes too are packed along outputs, and both in an interleaved order."""

    bits = 4

    def codes_shape(self) -> tuple[int, ...]:
        return self.shape[-1], *self.shape[:-2], num_words(self.shape[-2], 4)

    def unsigned_codes(self, arrays: Arrays, rows: slice, columns: slice) -> Array:
        return self.zero_points(arrays["codes"][columns], rows).T

    def zero_points(self, words: Array, rows: slice) -> Array:
        first, count = rows.start // 8, rows.stop - rows.start
        own = np.ascontiguousarray(words[:, first : -(-rows.stop // 8)].T).view(np.uint32)
        shifts = 4 * np.array(AWQ_PLACES, np.uint32)[:, None]
        codes = (own[:, None] >> shifts).astype(np.uint8).reshape(-1, len(words)) & np.uint8(15)
        return codes[rows.start - 8 * first :][:count].T


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: Array, bits: int, span: slice) -> Array:
    """Reads a range of each row's codes, lowest bits first. It must start at a multiple of 32."""
    own = words[:, span.start // GROUP * bits : num_words(span.stop, bits)]
    codes, count = np.ascontiguousarray(own).view(np.uint8), span.stop - span.start
    if bits == 4:
        codes = unpack_nibbles(codes)
    elif bits < 8:
        single = np.unpackbits(codes, axis=1, count=count * bits, bitorder="little")
        codes = np.packbits(single.reshape(len(own), count, bits), 2, bitorder="little")[..., 0]
    return codes[:, :count]
