"""The tensors in a checkpoint's safetensors files."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from jaxllm.checkpoint.source import INDEX, SINGLE, HubSource, Source, read_index
from jaxllm.errors import JaxllmError, first_line

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
COMPARED = 1 << 15  # elements at a time, so that they stay in the CPU's cache
COMPARED_ROWS = 4096  # are converted to float32 at a time


@dataclass(frozen=True)
class Tensor:
    """A tensor as a shard's header describes it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int  # of its bytes in the file

    def read(self) -> Any:
        with _open(self.file) as shard:
            return shard.get_tensor(self.name)

    def map(self) -> Any:
        """Like `read`, but the array is memory-mapped, so it changes if the file does."""
        return np.memmap(self.file, jnp.dtype(FLOATS[self.dtype]), "r", self.offset, self.shape)

    def read_part(self, dim: int, span: slice) -> Any:
        """Reads a range of one axis.

        It maps the file, since `pread` would read the whole tensor.
        """
        with _open(self.file, "mmap") as shard:
            return shard.get_slice(self.name)[(*[slice(None)] * dim, span)]

    def check_type(self) -> None:
        if self.dtype not in FLOATS:
            raise JaxllmError(
                f"tensor {self.name} has type {self.dtype}; supported: {', '.join(FLOATS)}"
            )

    def equals(self, other: Self) -> bool:
        """Whether all values are the same. It stops reading at the first difference."""
        if self.shape != other.shape:
            return False
        pairs = zip(self._runs(), other._runs(), strict=True)
        if self.dtype == other.dtype:  # bytes are far quicker to compare than 16-bit floats
            return all(a == b for a, b in pairs)
        return all(np.array_equal(self._floats(a), other._floats(b)) for a, b in pairs)

    def approximates(self, other: NDArray[Any]) -> bool:
        """Whether rounding explains all differences from `other`, which has the same shape."""
        own = self.read()
        for first in range(0, len(own), COMPARED_ROWS):
            a, b = (x[first : first + COMPARED_ROWS].astype(np.float32) for x in (other, own))
            if not np.allclose(a, b, rtol=2**-7, atol=1e-6):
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
    """A bias that the checkpoint leaves out, and that is read as zeros."""

    def read(self) -> Any:
        return np.zeros(self.shape, np.float32)

    def read_part(self, dim: int, span: slice) -> Any:
        return self.read()[span]


def read_tensors(source: Source) -> dict[str, Tensor]:
    """Downloads the weights, and reads their headers."""
    return {t.name: t for shard in _fetch_shards(source) for t in _read_header(shard)}


def may_store(source: Source, ending: str) -> bool:
    """Whether the checkpoint may have a tensor whose name has this ending.

    It downloads no weights, and so returns True unless the hub or the index rules that out.
    """
    names = source.peek(SINGLE) if isinstance(source, HubSource) else None
    if names is None:
        if source.fetch(SINGLE) or not source.fetch(INDEX):
            return True
        names = read_index(source.folder)
    return any(name.endswith(ending) for name in names)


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


def _read_header(file: Path) -> list[Tensor]:
    """Parses a shard's header. The library validates it, but does not expose the offsets."""
    with _open(file), file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        return [
            Tensor(file, name, tuple(t["shape"]), t["dtype"], stream.tell() + t["data_offsets"][0])
            for name, t in header.items()
        ]


def _open(file: Path, backend: str = "pread") -> Any:
    try:
        return safe_open(file, framework="numpy", backend=backend)
    except (SafetensorError, OSError) as error:
        raise JaxllmError(
            f"{file} is truncated or damaged ({first_line(error)}); delete {file.resolve()} and "
            "download it again"
        ) from None
