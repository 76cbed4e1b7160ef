"""A GGUF file's metadata and its list of tensors, read with the gguf library and checked."""

import hashlib
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGUFValueType

from jaxllm.checkpoint.gguf.blocks import BLOCKS
from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.errors import JaxllmError, first_line
from jaxllm.quantized import FORMATS

# The second has the types that llama.cpp has added since the gguf library's release.
TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType} | {
    42: "Q2_0",
    43: "F8_E4M3",
}
_LENGTH = struct.Struct("<Q")  # before each string


@dataclass(frozen=True)
class Strings:
    """An array of strings that is decoded on demand.

    Most starts never look inside the large ones.
    """

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        data, end = self.data, 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            yield data[start:end].decode(errors="replace")


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # arrays are numpy's, or Strings
    tensors: dict[str, GgufTensor]
    digest: bytes  # of the metadata


def read_header(parts: Sequence[Path]) -> Header:
    """Reads the header of a file, or of all the parts of a split one.

    The first part has the metadata.
    """
    first, *others = map(_read_part, parts)
    if (count := first.metadata.get("split.count") or 1) != len(parts):
        raise JaxllmError(
            f"{parts[0]} is one of {count} parts; keep them together, with names that end as in "
            f"-00001-of-{count:05}.gguf"
        )
    tensors = {name: t for part in (first, *others) for name, t in part.tensors.items()}
    return Header(first.metadata, tensors, first.digest)


class _Reader(gguf.GGUFReader):
    """A reader that takes an array in one piece, and notices a truncated file.

    The library makes a numpy array of each element, which for Llama 3's vocabulary takes half a
    minute and 600 MB.
    """

    entries: list[gguf.ReaderField]  # one for each tensor

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """The library would fail on a type that it does not know, and not name the tensor."""
        self.entries = fields

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = self._get(orig_offs + 4, np.uint64), orig_offs + 12
        if kind == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == GGUFValueType.STRING:
            data, end = self.data.data, start
            try:
                for _ in range(count[0]):
                    end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
            except (struct.error, OverflowError):
                raise EOFError from None
            values = self._get(start, np.uint8, end - start)
        else:
            values = self._get(start, self.gguf_scalar_to_np[kind], count[0])
        return 12 + values.nbytes, [count, values], [], [GGUFValueType.ARRAY, kind]


def _read_part(file: Path) -> Header:
    """Reads one file's header.

    The result holds no reference to the reader, so the file is unmapped afterwards.
    """
    reader = _open(file)
    if reader.byte_order != "I":
        raise JaxllmError(f"{file} is big-endian; gguf-convert-endian converts it")
    tensors = {entry.name: _tensor(file, reader.data_offset, entry) for entry in reader.entries}
    if len(tensors) < len(reader.entries):
        raise JaxllmError(f"{file} is damaged: it lists a tensor twice; {_again(file)}")
    if cut := [t for t in tensors.values() if t.offset + t.num_bytes > len(reader.data)]:
        raise _truncated(file, f", before the end of the tensor {cut[0].name:.100}")
    metadata = {name: _value(field) for name, field in reader.fields.items()}
    return Header(
        metadata, tensors, hashlib.sha256(reader.data.data[: reader.data_offset]).digest()
    )


def _tensor(file: Path, start: int, entry: gguf.ReaderField) -> GgufTensor:
    *_, sizes, number, offset = (part.tolist() for part in entry.parts)
    name, shape, kind = entry.name, tuple(sizes[::-1]), TYPE_NAMES.get(number[0], str(number[0]))
    if kind in FLOATS:
        block, size = 1, jnp.dtype(FLOATS[kind]).itemsize
    elif kind in BLOCKS:
        block, size = FORMATS[kind].block, BLOCKS[kind][0].itemsize
    else:
        raise JaxllmError(
            f"{file} has the tensor {name:.100} in the type {kind}, which is not supported; those "
            "that llama-quantize writes are"
        )
    if not shape or shape[-1] % block:
        raise JaxllmError(
            f"{file} is damaged: the {kind} tensor {name:.100} has the shape {shape[:8]}; "
            f"{_again(file)}"
        )
    return GgufTensor(
        file, name, shape, kind, int(start) + offset[0], math.prod(shape) // block * size
    )


def _again(file: Path) -> str:
    return f"delete {file.resolve()} and download it again"


def _truncated(file: Path, where: str = "") -> JaxllmError:
    size = file.stat().st_size
    return JaxllmError(f"{file} is truncated: it ends after {size:,} bytes{where}; {_again(file)}")


def _open(file: Path) -> _Reader:
    try:
        with file.open("rb") as opened:
            start = opened.read(4)
        if not b"GGUF".startswith(start):
            raise JaxllmError(
                f"{file} is not a GGUF file (it starts with {start!r}); {_again(file)}"
            )
        if not start:
            raise EOFError
        return _Reader(file)
    except OSError as error:
        raise JaxllmError(f"cannot read {file}: {error.strerror}") from None
    except EOFError:
        raise _truncated(file) from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise JaxllmError(
            f"{file} is damaged, or has a version that the gguf library does not know "
            f"({first_line(error)})"
        ) from None


def _value(field: gguf.ReaderField) -> Any:
    kind, last = field.types[0], field.parts[-1]
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return Strings(last.tobytes(), int(field.parts[-2][0]))
    if kind == GGUFValueType.ARRAY:
        return np.array(last)
    if kind == GGUFValueType.STRING:
        return last.tobytes().decode(errors="replace")
    # Going through a string turns a float32 1e-5 into 1e-5, and not 9.99999975e-6.
    return float(str(last[0])) if kind == GGUFValueType.FLOAT32 else field.contents()
