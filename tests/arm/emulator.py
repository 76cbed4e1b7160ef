"""The aarch64 library running under qemu-user, behind the interfaces of the native one."""

import struct
import subprocess

import numpy as np

from tests.arm.toolchain import SYSROOT, tool

PLAIN, WITH_DOT_PRODUCTS, WITH_MATRICES = "cortex-a72", "neoverse-n1", "max"
HANDLER, NUMBER, TEXT = range(3)  # the requests of runner.cc
DTYPES = {  # XLA_FFI_DataType
    "bool": 1,
    "int8": 2,
    "int32": 4,
    "int64": 5,
    "float16": 10,
    "float32": 11,
    "bfloat16": 16,
    "float8_e5m2": 19,
    "float8_e4m3fn": 20,
}


class Emulator:
    def __init__(self, runner, library, processor):
        command = [tool("qemu-aarch64"), "-cpu", processor, "-L", SYSROOT, runner, library]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.isas = [self.text("isa_name", i) for i in range(self._number("num_isas"))]
        self.isa, self.num_calls = self.isas[0], 0

    def close(self):
        self._process.kill()
        self._process.communicate()

    def configure(self, isa, num_threads):
        """As `Library.configure`."""
        self._number("use_isa", self.isas.index(isa))
        self._number("set_num_threads", num_threads)
        self.isa = isa

    def call(self, name, like, *operands, in_place=False, **attributes):
        """As `calls._call`. Results start as NaN, so what a kernel does not write shows."""
        results = [np.empty(out.shape, out.dtype) for out in like]
        for result in results:
            result.view(np.uint8).fill(0xFF)
        if in_place:
            results[0] = np.asarray(operands[0])
        names = sorted(attributes)
        lists = operands, results, [attributes[key] for key in names]
        self._send(name, HANDLER, *map(_arrays, lists), *(_bytes(key.encode()) for key in names))
        error, *replies = (self._receive() for _ in range(1 + len(results)))
        self.num_calls += 1
        if error:
            raise RuntimeError(error.decode())
        return [
            np.frombuffer(reply, result.dtype).reshape(result.shape)
            for reply, result in zip(replies, results, strict=True)
        ]

    def text(self, name, argument=0):
        self._send(name, TEXT, _numbers(argument))
        return self._receive().decode()

    def _number(self, name, argument=0):
        self._send(name, NUMBER, _numbers(argument))
        return int.from_bytes(self._receive(), "little")

    def _send(self, name, request, *parts):
        function = _bytes(f"jaxllm_{name}".encode())
        self._process.stdin.write(b"".join([function, _numbers(request), *parts]))
        self._process.stdin.flush()

    def _receive(self):
        size = self._process.stdout.read(8)
        assert size, f"the emulated process ended with status {self._process.wait()}"
        return self._process.stdout.read(int.from_bytes(size, "little"))


def _numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _bytes(data):
    return _numbers(len(data)) + data


def _arrays(arrays):
    return _numbers(len(arrays)) + b"".join(
        _numbers(DTYPES[array.dtype.name], array.ndim, *array.shape) + _bytes(array.tobytes())
        for array in map(np.asarray, arrays)
    )
