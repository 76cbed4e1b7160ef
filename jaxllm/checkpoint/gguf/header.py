"""A GGUF file's metadata and its list of tensors, read with the gguf library and checked."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from jaxllm.checkpoint.gguf.tensor import GgufTensor
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.errors import JaxllmError, first_line
from jaxllm.quantized import FORMATS

TYPES = (*FLOATS, *FORMATS)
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
    tensors = {}
    for t in reader.tensors:
        shape, dtype = tuple(t.shape.tolist()[::-1]), t.tensor_type.name
        tensors[t.name] = GgufTensor(file, t.name, shape, dtype, t.data_offset, t.n_bytes)
    if refused := {t.dtype: t.name for t in tensors.values() if t.dtype not in TYPES}:
        listed = ", ".join(f"{dtype} ({name})" for dtype, name in sorted(refused.items()))
        raise JaxllmError(
            f"{file} has tensors of type {listed}; supported: {', '.join(TYPES)}, as in most "
            "Q4_K_M, Q5_K_M, Q6_K and Q8_0 files"
        )
    metadata = {name: _value(field) for name, field in reader.fields.items()}
    return Header(
        metadata, tensors, hashlib.sha256(reader.data.data[: reader.data_offset]).digest()
    )


def _open(file: Path) -> _Reader:
    again = f"delete {file.resolve()} and download it again"
    try:
        with file.open("rb") as opened:
            start = opened.read(4)
        if not b"GGUF".startswith(start):
            raise JaxllmError(f"{file} is not a GGUF file (it starts with {start!r}); {again}")
        if not start:
            raise EOFError
        return _Reader(file)
    except OSError as error:
        raise JaxllmError(f"cannot read {file}: {error.strerror}") from None
    except EOFError:
        size = file.stat().st_size
        raise JaxllmError(f"{file} is truncated: it ends after {size:,} bytes; {again}") from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise JaxllmError(
            f"{file} is damaged, or has a version or a tensor type that the gguf library does not "
            f"know ({first_line(error)}); supported types: {', '.join(TYPES)}"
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
