"""The tiny quantized checkpoints that tests/fixtures/record_quantized.py has made."""

import functools
import hashlib
import tarfile
from pathlib import Path

import numpy as np

from tests import tiny

ARCHIVE = Path(__file__).parent / "fixtures" / "quantized.tar.xz"
TOKENS = [(37 * i * i + 11 * i) % 264 for i in range(24)]


def digest(matrix):
    """Adding zero gives both zeros one sign."""
    return hashlib.sha256((matrix.astype(np.float32) + 0).tobytes()).hexdigest()[:16]


@functools.cache
def contents():
    with tarfile.open(ARCHIVE) as archive:
        return {Path(m.name): archive.extractfile(m).read() for m in archive if m.isfile()}


def names():
    return sorted({path.parts[0] for path in contents()})


def write(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    tiny.write_json(folder / "tokenizer.json", tiny.tokenizer_json())
    for path, data in contents().items():
        if path.parts[0] == name:
            (folder / path.name).write_bytes(data)
    return folder
