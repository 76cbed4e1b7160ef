"""Choosing a backend, with a stand-in for the GPU: its kernels run in the interpreter."""

import dataclasses
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.ops import select
from jaxllm.ops.gpu.backend import PallasBackend
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check import problem
from jaxllm.ops.xla import XlaBackend
from jaxllm.pallas_kernels import blocks, experts, sample, softmax
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from tests import tiny
from tests.fixtures import cases
from tests.ops.conformance import shape

SMALL = [shape(32, 1, 16, 16, "float32")]


@pytest.fixture
def pretend(monkeypatch):
    def pretend(capability="8.9", platform="gpu"):
        gpu = SimpleNamespace(
            platform=platform, compute_capability=capability, core_count=8, device_kind="Some Card"
        )
        cpus = jax.devices()
        for name in ("devices", "local_devices"):
            monkeypatch.setattr(jax, name, lambda backend=None: cpus if backend == "cpu" else [gpu])
        monkeypatch.setattr(PallasBackend, "interpret", True)

    problem._jit.cache_clear()
    yield pretend
    problem._jit.cache_clear()


@pytest.mark.interpreted
def test_an_nvidia_card_gets_the_triton_kernels_once_they_pass_the_self_check(pretend, caplog):
    pretend()
    assert select_backend("auto", SMALL) == PallasBackend(
        "gpu", gpu=GpuInfo(89, 8), dialect="triton"
    )
    assert not caplog.text


@pytest.mark.parametrize(("capability", "platform"), [("gfx942", "gpu"), (None, "tpu")])
def test_other_accelerators_get_xla(pretend, capability, platform):
    pretend(capability, platform)
    assert select_backend("auto") == XlaBackend(platform)


def test_mosaic_can_be_asked_for(pretend, monkeypatch):
    pretend("9.0")
    monkeypatch.setenv("JAXLLM_GPU_KERNEL", "mosaic")
    assert select_backend("auto").dialect == "mosaic"
    monkeypatch.setenv("JAXLLM_GPU_KERNEL", "cuda")
    with pytest.raises(JaxllmError, match="must be triton or mosaic"):
        select_backend("auto")


@pytest.mark.parametrize(
    ("capability", "head_dim", "triton", "reason"),
    [
        ("7.5", 64, True, "needs compute capability 8.0, and this GPU has 7.5"),
        ("8.0", 320, True, "heads of up to 256, not 320"),
        ("8.0", 64, False, "has no Triton backend"),
    ],
)
def test_what_no_kernel_covers_falls_back_to_xla_and_says_why(
    pretend, monkeypatch, caplog, capability, head_dim, triton, reason
):
    pretend(capability)
    monkeypatch.setattr(select, "find_fault", lambda *_: None)
    if not triton:
        monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    assert select_backend("auto", [shape(1, 1, head_dim, 16, "bfloat16")]) == XlaBackend("gpu")
    assert reason in caplog.text


def refuse(*_, **__):
    raise RuntimeError("ptxas exited with 255\nand a long trace")


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("module", "name", "broken", "report"),
    [
        (softmax, "LOG2_E", 1.44, "paged_attention over what reshape_and_cache wrote was off by"),
        (blocks, "reshape_and_cache", lambda pool, *_, **__: pool + jnp.nan, "wrote gave NaN"),
        (blocks, "copy_blocks", lambda pool, *_, **__: pool, "copy_blocks was off by"),
        (sample, "_passing", lambda *_: jnp.int32(0), "sample was off by"),
        (experts, "multiply", lambda tiles, *_, **__: tiles, "experts was off by"),
        (blocks, "reshape_and_cache", refuse, "in reshape_and_cache: ptxas exited with 255\n"),
    ],
)
def test_a_faulty_kernel_is_named_and_not_used(
    pretend, monkeypatch, caplog, module, name, broken, report
):
    pretend()
    monkeypatch.setattr(module, name, broken)
    jax.clear_caches()
    shapes = [dataclasses.replace(one, has_experts=module is experts) for one in SMALL]
    assert select_backend("auto", shapes) == XlaBackend("gpu")
    assert report in caplog.text
    jax.clear_caches()


def test_an_accelerator_on_which_nothing_works_leaves_the_cpu(pretend, monkeypatch, caplog):
    pretend(None, "tpu")
    monkeypatch.setattr(XlaBackend, "paged_attention", refuse)
    assert select_backend("auto", SMALL).name == "cpu"
    assert "No backend works on the Some Card" in caplog.text


def test_a_card_without_jaxs_plugin_gets_a_hint(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(select, "NVIDIA_DRIVER", tmp_path / "absent")
    monkeypatch.setattr(select, "entry_points", lambda group: [])
    assert select_backend("auto").name == "cpu"
    assert not caplog.text
    monkeypatch.setattr(select, "NVIDIA_DRIVER", tmp_path)
    assert select_backend("auto").name == "cpu"
    assert 'pip install "jax[cuda13]<0.12.2"' in caplog.text
    with pytest.raises(JaxllmError, match=r"needs an NVIDIA GPU.*jax\[cuda13\]"):
        select_backend("pallas")


@dataclasses.dataclass(frozen=True)
class Outside(XlaBackend):
    name = "outside"


class Wrong(Outside):
    def apply_rope(self, queries, keys, *_):
        return queries, keys


def offer(device):
    return Outside(device.platform)


def offer_wrong(device):
    return Wrong(device.platform)


def decline(device):
    return None


@pytest.fixture
def register(monkeypatch, tmp_path):
    def register(function):
        info = tmp_path / "outside-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: outside\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(
            f"[jaxllm.backends]\noutside = {__name__}:{function}"
        )
        monkeypatch.syspath_prepend(tmp_path)

    return register


def test_a_package_can_register_a_backend(register, checkpoint):
    register("offer")
    assert select_backend("auto") == Outside()
    assert select_backend("cpu").name == "cpu"
    llm = LLM(checkpoint, backend="outside", max_num_batched_tokens=1)
    (result,) = llm.generate(tiny.TOKENS[:50], SamplingParams(temperature=0, max_tokens=4))
    assert llm._engine.runner.model.backend == Outside()
    assert result.outputs[0].token_ids == cases.recorded("tiny")["llama"][:4]
    with pytest.raises(JaxllmError, match=r"must be one of auto, .*, xla, outside"):
        select_backend("inside")


def test_a_registered_backend_must_pass_the_self_check(register, caplog):
    register("offer_wrong")
    assert select_backend("auto", SMALL).name == "cpu"
    assert "apply_rope was off by" in caplog.text


@pytest.mark.parametrize(
    ("function", "reason"), [("decline", "does not run on the device"), ("refuse", "ptxas exited")]
)
def test_one_that_declines_or_fails_is_an_error_only_when_asked_for(register, function, reason):
    register(function)
    assert select_backend("auto").name == "cpu"
    with pytest.raises(JaxllmError, match=reason):
        select_backend("outside")
