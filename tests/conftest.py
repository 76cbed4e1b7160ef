import gc
import os

import hypothesis
import jax
import pytest

from jaxllm import LLM
from jaxllm.cpu_kernels import library
from jaxllm.ops.select import select_backend
from tests import tiny
from tests.helpers import reschedule

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# Tracing makes millions of objects that live on, and by default the collector keeps visiting them.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_num_cpu_devices", 4)  # virtual ones, for tests/mesh


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="leave XLA's machine code unoptimized"
    )


def pytest_configure(config):
    """Tiny models take far longer to compile than to run."""
    if config.getoption("quick_compile"):
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        if jax.__version_info__[:2] == (0, 10):  # in the others, the unknown flag is fatal
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])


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
