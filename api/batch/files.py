"""Reads a batch's requests and writes its results, without holding either in memory.

A result's id has a digest of the model's name and the whole input, and then its request's number.
So the output alone shows whose it is and what is left to do, with no second file to keep in step.
"""

import codecs
import contextlib
import fcntl
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import msgspec

from jaxllm.api.jobs.bodies import MAX_BODY_BYTES
from jaxllm.api.jobs.job import Json
from jaxllm.errors import JaxllmError, brief


class Line(NamedTuple):
    number: int  # from 1; blank lines are not counted
    data: bytes  # which is cut just past MAX_BODY_BYTES


class Result(NamedTuple):
    number: int
    custom_id: Any
    status: int
    body: Json


class _Written(msgspec.Struct):
    """What a later run reads of a result."""

    error: Json | None


@dataclass(frozen=True)
class BatchInput:
    path: Path
    count: int = 0
    digest: bytes = b""

    @classmethod
    def scan(cls, path: Path) -> Self:
        if not path.is_file():
            raise JaxllmError(f"--input-file {path} is not a file on this machine")
        count, digest = 0, hashlib.sha256()
        for count, data in cls(path)._read():  # noqa: B007
            digest.update(data + b"\n")
        return cls(path, count, digest.digest())

    def lines(self) -> Iterator[Line]:
        digest = hashlib.sha256()
        for line in self._read():
            if line.number > self.count:  # it was added after the scan
                break
            digest.update(line.data + b"\n")
            yield line
        if digest.digest() != self.digest:
            raise JaxllmError(f"{self.path} has changed during the run; start a new output file")

    def _read(self) -> Iterator[Line]:
        with _explained("read", self.path), self.path.open("rb") as file:
            if file.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise JaxllmError(f"{self.path} is UTF-16 text; save it as UTF-8")
            number, read = 0, functools.partial(file.readline, MAX_BODY_BYTES + 8)
            for data in iter(read, b""):
                rest = data
                while rest and not rest.endswith(b"\n"):
                    rest = read()
                if data := data.removeprefix(codecs.BOM_UTF8).strip():
                    yield Line(number := number + 1, data)


class BatchOutput:
    """Only ever appends, except that it drops a last line that a killed run left unfinished."""

    def __init__(self, path: Path, file: BinaryIO, requests: BatchInput, model: str) -> None:
        self.path, self._file, self._count = path, file, requests.count
        job = hashlib.sha256(requests.digest + os.fsencode(model)).hexdigest()[:16]
        self._prefix = f"batch_req_{job}_"
        self._done = bytearray(requests.count // 8 + 1)  # a bit for each request
        self.num_done = self.num_failed = 0
        self.first_error = ""

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, requests: BatchInput, model: str) -> Iterator[Self]:
        if path.exists() and not path.is_file():
            raise JaxllmError(f"--output-file {path} must be an ordinary file, to resume from")
        with _explained("write", path):
            file = path.open("a+b", buffering=0)
        with file:
            with _explained("write", path):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise JaxllmError(f"another run is writing {path}") from None
                output = cls(path, file, requests, model)
                output._resume()
            yield output
            with _explained("write", path):
                os.fsync(file)

    def has(self, number: int) -> bool:
        return bool(self._done[number // 8] >> number % 8 & 1)

    def write(self, result: Result) -> None:
        """A failure is in `response`, as at OpenAI, and in `error`, as in vLLM."""
        key, error = f"{self._prefix}{result.number}", result.body.get("error")
        response = {"status_code": result.status, "request_id": key, "body": result.body}
        record = {"id": key, "custom_id": result.custom_id, "response": response, "error": error}
        data = msgspec.json.encode(record) + b"\n"
        with _explained("write", self.path):
            while data:
                data = data[self._file.write(data) :]
        self._count_result(result.number, error)

    def _count_result(self, number: int, error: Json | None) -> None:
        self._done[number // 8] |= 1 << number % 8
        self.num_done += 1
        if error:
            self.num_failed += 1
            self.first_error = self.first_error or brief(error.get("message"))

    def _resume(self) -> None:
        opening = f'{{"id":"{self._prefix}'.encode()
        with self.path.open("rb") as file:
            kept = 0
            while (start := file.read(len(opening))) and opening.startswith(start):
                if not (rest := file.readline()).endswith(b"\n"):
                    self._file.truncate(kept)
                    return
                self._read_result(start, rest)
                kept = file.tell()
        if start:
            raise self._foreign()

    def _read_result(self, start: bytes, rest: bytes) -> None:
        found = re.match(rb'(\d{1,18})"', rest)
        if not found or not 0 < int(found[1]) <= self._count or self.has(int(found[1])):
            raise self._foreign()
        try:
            written = msgspec.json.decode(start + rest, type=_Written)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._foreign() from None
        self._count_result(int(found[1]), written.error)

    def _foreign(self) -> JaxllmError:
        return JaxllmError(
            f"{self.path} is not the output of this input and this model, or has been edited; "
            "choose another --output-file, or delete that one"
        )


@contextlib.contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxllmError(f"cannot {verb} {path}: {error.strerror}") from None
