import functools
from pathlib import Path

import jax
import pytest

from jaxllm.cpu_kernels import calls
from jaxllm.ops.cpu.backend import CpuBackend
from jaxllm.ops.self_check import problem
from tests.arm import toolchain
from tests.arm.emulator import PLAIN, Emulator

LINUX = "CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64"


@pytest.fixture(scope="session", params=["clang", pytest.param("gcc", marks=pytest.mark.slow)])
def library(request, tmp_path_factory):
    """Built by clang, as on a Mac, or by gcc, as on most other Arm machines."""
    compiler = getattr(toolchain, request.param)()
    return toolchain.build(tmp_path_factory.mktemp(request.param), compiler, *LINUX)


@pytest.fixture(scope="session")
def emulators(library):
    runner, source = library.with_name("runner"), Path(__file__).with_name("runner.cc")
    toolchain.run(*toolchain.clang(), "-isystem", jax.ffi.include_dir(), source, "-o", runner)
    started = []

    @functools.cache
    def emulator(processor):
        started.append(Emulator(runner, library, processor))
        return started[-1]

    yield emulator
    for each in started:
        each.close()


@pytest.fixture
def processor():
    """The oldest kind, on which a later instruction would be a crash."""
    return PLAIN


@pytest.fixture
def kernels(emulators, processor):
    emulator = emulators(processor)
    emulator.configure(emulator.isas[0], 3)
    return emulator


@pytest.fixture
def backend(kernels, monkeypatch):
    """`cpu`, with nothing traced and each kernel call sent to the emulator."""
    monkeypatch.setattr(calls, "_call", kernels.call)
    monkeypatch.setattr("jaxllm.cpu_kernels.library.load", lambda: kernels)
    monkeypatch.setattr(jax, "jit", lambda function, **_: function)
    monkeypatch.setattr(problem, "_jit", problem._jit.__wrapped__)
    before = kernels.num_calls
    yield CpuBackend()
    assert kernels.num_calls > before, "the test did not reach the emulator"
