import gc
import os
import time
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxllm import LLM
from jaxllm.cpu_kernels import library
from jaxllm.ops.cpu.backend import CpuBackend
from jaxllm.ops.select import select_backend
from jaxllm.ops.xla import XlaBackend
from tests import tiny
from tests.helpers import reschedule

pytest_plugins = ["tests.selection"]

NEXT_COUNT = pytest.StashKey()

# The phase that explains a failure traces every line, and takes minutes on the state machine.
PHASES = set(hypothesis.Phase) - {hypothesis.Phase.explain}
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=PHASES
)
hypothesis.settings.load_profile("seeded")
# Tracing makes millions of objects that live on, and by default the collector keeps visiting them.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_num_cpu_devices", 4)  # virtual ones, for tests/mesh


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="compile fewer programs, and unoptimized"
    )


def pytest_configure(config):
    # xdist's workers inherit this. They have a core each, and OpenBLAS's idle threads spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Tiny models take far longer to compile than to run.
    if config.getoption("quick_compile"):
        flags = [
            "--xla_backend_optimization_level=0",
            "--xla_cpu_parallel_codegen_split_count=1",
            "--xla_llvm_disable_expensive_passes=true",
        ]
        if jax.__version_info__[:2] == (0, 10):  # in the others, the unknown flag is fatal
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
        jax.config.update("jax_traceback_in_locations_limit", 0)


@pytest.fixture(autouse=True)
def _two_buckets(pytestconfig, monkeypatch):
    """An engine that one test starts gets two buckets. Shared engines start before this applies."""
    if pytestconfig.getoption("quick_compile"):
        for backend in (CpuBackend, XlaBackend):
            monkeypatch.setattr(backend, "buckets", lambda _, largest: sorted({1, largest}))


@pytest.fixture(autouse=True)
def _room_for_programs(pytestconfig):
    """JAX keeps what it compiles, and XLA aborts at Linux's limit of 65,530 memory mappings."""
    if time.monotonic() < pytestconfig.stash.get(NEXT_COUNT, 0):  # counting outlasts most tests
        return
    pytestconfig.stash[NEXT_COUNT] = time.monotonic() + 2
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def _own_compile_cache(tmp_path_factory):
    os.environ["JAXLLM_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def _engine(checkpoint):
    return LLM(checkpoint, max_num_seqs=16, max_num_batched_tokens=64, swap_space=0.01)


@pytest.fixture
def llm(_engine):
    """One engine for many tests, each of which finds its cache empty."""
    reschedule(_engine)
    return _engine


@pytest.fixture
def kernels():
    """The C++ library, whose settings are put back afterwards."""
    select_backend("cpu")
    loaded = library.load()
    before = loaded.isa, loaded.num_threads
    yield loaded
    loaded.configure(*before)
