"""The tensors in a checkpoint's safetensors files."""

import json
import math
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from jaxllm.checkpoint.source import INDEX, SINGLE, HubSource, Source, read_index, weight_files
from jaxllm.errors import JaxllmError, first_line
from jaxllm.ops.rounding import is_rounding_of
from jaxllm.quantized import QuantFormat

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
DTYPES = FLOATS | {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "uint8"}  # the second is an exponent
DTYPES |= {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}
COMPARED = 1 << 15  # elements at a time, so that they stay in the CPU's cache
COMPARED_ROWS = 4096  # are converted to float32 at a time
PEEKS = 8  # headers that the hub is asked for at once


@dataclass(frozen=True)
class Tensor:
    """A tensor as a shard's header describes it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int  # of its bytes in the file

    @property
    def format(self) -> QuantFormat | None:
        """The format of the QuantizedWeight that reading it gives, if it gives one."""
        return None

    def expecting(self, shape: tuple[int, ...]) -> "Tensor":
        """Returns the tensor, once it has been checked against the model's shape for it."""
        if self.shape != shape:
            raise JaxllmError(
                f"tensor {self.name} has shape {self.shape}; config.json gives {shape}"
            )
        return self

    def is_spare(self) -> bool:
        """Whether a model that has no place for it loses nothing."""
        return False

    def read(self) -> Any:
        """Copies it from the file. Mapped pages would count toward the process's memory too."""
        with _open(self.file):  # which checks that the file is still whole
            dtype, size = jnp.dtype(DTYPES[self.dtype]), math.prod(self.shape)
            return np.fromfile(self.file, dtype, size, offset=self.offset).reshape(self.shape)

    def map(self) -> Any:
        """Like `read`, but the array is memory-mapped, so it changes if the file does."""
        return np.memmap(self.file, jnp.dtype(DTYPES[self.dtype]), "r", self.offset, self.shape)

    def read_part(self, dim: int, span: slice) -> Any:
        """Reads a range of one axis."""
        with _open(self.file) as shard:
            return shard.get_slice(self.name)[(*[slice(None)] * dim, span)]

    def check_type(self) -> None:
        if self.dtype not in FLOATS:
            raise JaxllmError(
                f"tensor {self.name} has type {self.dtype}; supported: {', '.join(FLOATS)}, and "
                "quantized weights that come with their scales and a quantization_config"
            )

    def equals(self, other: Self) -> bool:
        """Whether all values are the same. It stops reading at the first difference."""
        if self.shape != other.shape or self.format or other.format:
            return False
        pairs = zip(self._runs(), other._runs(), strict=True)
        if self.dtype == other.dtype:  # bytes are far quicker to compare than 16-bit floats
            return all(a == b for a, b in pairs)
        return all(np.array_equal(self._floats(a), other._floats(b)) for a, b in pairs)

    def approximates(self, other: NDArray[Any]) -> bool:
        """Whether rounding explains all differences from `other`, which has the same shape."""
        own = self.read()
        for first in range(0, len(other), COMPARED_ROWS):
            rows = slice(first, first + COMPARED_ROWS)
            mine, theirs = own[rows], other[rows].astype(np.float32)
            if self.format:
                is_close = is_rounding_of(mine, theirs)
            else:
                is_close = np.allclose(theirs, mine.astype(np.float32), rtol=2**-7, atol=1e-6)
            if not is_close:
                return False
        return True

    def _floats(self, run: bytes) -> NDArray[np.float32]:
        return np.frombuffer(run, jnp.dtype(FLOATS[self.dtype])).astype(np.float32)

    def _runs(self) -> Iterator[bytes]:
        """Yields the tensor's bytes, a chunk at a time."""
        self.check_type()
        dtype, size = jnp.dtype(FLOATS[self.dtype]), math.prod(self.shape)
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for first in range(0, size, COMPARED):
                yield file.read(min(COMPARED, size - first) * dtype.itemsize)


class Zeros(Tensor):
    """A vector that the checkpoint leaves out, and that is read as zeros."""

    def read(self) -> Any:
        return np.zeros(self.shape, np.float32)

    def read_part(self, dim: int, span: slice) -> Any:
        return self.read()[span]


def read_tensors(source: Source) -> dict[str, Tensor]:
    """Downloads the weights, and reads their headers."""
    return {t.name: t for shard in _fetch_shards(source) for t in read_header(shard)}


def peek_tensors(source: Source) -> dict[str, Tensor]:
    """Like `read_tensors`, but it downloads no weights if the hub gives their headers.

    So the tensors have their types and shapes, and may not be read.
    """
    if not isinstance(source, HubSource):
        return read_tensors(source)
    if SINGLE not in (source.files or [SINGLE]):
        source.fetch(INDEX)
    files = weight_files(source.folder)
    absent = [file for file in files if not (source.folder / file).is_file()]
    with ThreadPoolExecutor(PEEKS) as pool:
        headers = dict(zip(absent, pool.map(source.peek, absent), strict=True))
    if None in headers.values():
        return read_tensors(source)
    tensors: list[Tensor] = []
    for file in sorted({*files} - {INDEX}):
        path, header = source.folder / file, headers.get(file)
        remote = (
            Tensor(path, name, tuple(t.shape), t.dtype, 0) for name, t in (header or {}).items()
        )
        tensors += read_header(path) if header is None else remote
    return {tensor.name: tensor for tensor in tensors}


def may_store(source: Source, pattern: str) -> bool:
    """Whether the checkpoint may have a tensor in whose name this regular expression is found.

    It downloads weights only if they are one file, and the hub does not give that file's header.
    """
    names: Collection[str] | None = source.peek(SINGLE) if isinstance(source, HubSource) else None
    if names is None and source.fetch(SINGLE):
        names = [tensor.name for tensor in read_header(source.folder / SINGLE)]
    if names is None:
        if not source.fetch(INDEX):
            return True
        names = read_index(source.folder)
    return any(re.search(pattern, name) for name in names)


def _fetch_shards(source: Source) -> list[Path]:
    """Fetches the weights.

    It takes only the files that the index names, since repositories often hold the weights twice.
    """
    if source.fetch(SINGLE):
        return [source.folder / SINGLE]
    if not source.fetch(INDEX):
        raise JaxllmError(
            f"{source.name} has neither {SINGLE} nor {INDEX}; "
            "jaxllm never unpickles .bin or .pt files; if you trust them, convert them with "
            "transformers: AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER), "
            "or for T5 with AutoModelForSeq2SeqLM"
        )
    shards = sorted(set(read_index(source.folder).values()))
    for shard in shards:
        if not source.fetch(shard):
            raise JaxllmError(
                f"{source.name} is missing the shard {shard:.200}, which {INDEX} names"
            )
    return [source.folder / shard for shard in shards]


def read_header(file: Path) -> list[Tensor]:
    """Parses a shard's header. The library validates it, but does not expose the offsets."""
    with _open(file), file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        return [
            Tensor(file, name, tuple(t["shape"]), t["dtype"], stream.tell() + t["data_offsets"][0])
            for name, t in header.items()
        ]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise JaxllmError(
            f"{file} is truncated or damaged ({first_line(error)}); delete {file.resolve()} and "
            "download it again"
        ) from None
