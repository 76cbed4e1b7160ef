"""Choosing a backend, with a stand-in for the GPU: its kernels run in the interpreter."""

import dataclasses
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxllm
from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.ops import select
from jaxllm.ops.backend import Routing
from jaxllm.ops.gpu import select as gpu_select
from jaxllm.ops.gpu.backend import Kernels, PallasBackend
from jaxllm.ops.gpu.dialect import Dialect
from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check import problem
from jaxllm.ops.xla import XlaBackend
from jaxllm.pallas_kernels import softmax
from jaxllm.pallas_kernels.gpu_info import GpuInfo
from jaxllm.pallas_kernels.triton import blocks, experts, sample
from tests import tiny
from tests.fixtures import cases
from tests.ops.conformance import shape

SMALL = [shape(32, 1, 16, 16, "float32")]
TRITON = Kernels(*["triton"] * len(Kernels()))._replace(
    matmul="xla", norm="xla", recurrent="xla", float8="xla"
)
MOSAIC = Kernels(*["mosaic"] * len(Kernels()))._replace(routing="xla")


@pytest.fixture
def pretend(monkeypatch):
    def pretend(capability="8.9", platform="gpu"):
        gpu = SimpleNamespace(
            platform=platform, compute_capability=capability, core_count=8, device_kind="Some Card"
        )
        cpus = jax.devices()
        for name in ("devices", "local_devices"):
            monkeypatch.setattr(jax, name, lambda backend=None: cpus if backend == "cpu" else [gpu])
        monkeypatch.setattr(Dialect, "interpret", True)

    problem._jit.cache_clear()
    yield pretend
    problem._jit.cache_clear()


@pytest.mark.interpreted
def test_an_nvidia_card_gets_the_triton_kernels_once_they_pass_the_self_check(pretend, caplog):
    pretend()
    expected = PallasBackend("gpu", gpu=GpuInfo(89, 8), kernels=TRITON)
    assert select_backend("auto", SMALL) == expected
    assert "(Some Card; triton: attention, cache, quantized_matmul" in expected.describe()
    assert not caplog.text


@pytest.mark.parametrize(("capability", "platform"), [("gfx942", "gpu"), (None, "tpu")])
def test_other_accelerators_get_xla(pretend, capability, platform):
    pretend(capability, platform)
    assert select_backend("auto") == XlaBackend(platform)


@pytest.fixture
def kernels_for(pretend, monkeypatch):
    """What is chosen if every trial passes, with a jax that has these dialects."""

    def kernels_for(capability, dialects, name="auto", **options):
        def lack(backend, dialect, operation, shape=None):
            has_kernel = dialect in (getattr(TRITON, operation), getattr(MOSAIC, operation))
            has_kernel &= operation != "float8" or backend.gpu.capability == 90
            if dialect != "xla" and not (dialect in dialects and has_kernel):
                return f"no {dialect}"
            return None if dialect == "xla" else Dialect.lacks(backend, operation, shape)

        pretend(capability)
        monkeypatch.setattr(gpu_select, "lack", lack)
        for module in (select, gpu_select):
            monkeypatch.setattr(module, "find_fault", lambda *_, **__: None)
        backend = select_backend(name, options.pop("shapes", SMALL), **options)
        return getattr(backend, "kernels", backend.name)

    return kernels_for


def test_triton_leads_and_mosaic_does_what_it_cannot(kernels_for):
    assert kernels_for("9.0", ["triton"]) == TRITON
    assert kernels_for("9.0", ["mosaic", "triton"]) == TRITON._replace(
        recurrent="mosaic", float8="mosaic"
    )
    assert kernels_for("9.0", ["mosaic"]) == MOSAIC
    assert kernels_for("8.0", ["mosaic"]) == MOSAIC._replace(matmul="xla", norm="xla", float8="xla")


def test_a_dialect_can_be_asked_for(kernels_for, monkeypatch):
    for name, capability, expected in (
        ("mosaic", "8.0", MOSAIC._replace(float8="xla")),
        ("triton", "9.0", TRITON),
    ):
        monkeypatch.setenv("JAXLLM_GPU_KERNEL", name)
        assert kernels_for(capability, ["mosaic", "triton"]) == expected
    monkeypatch.setenv("JAXLLM_GPU_KERNEL", "cuda")
    with pytest.raises(JaxllmError, match="must be triton or mosaic"):
        select_backend("auto")


def test_a_shape_that_no_kernel_covers_loses_only_its_own_operation(kernels_for, caplog):
    wide = [shape(1, 1, 640, 16, "bfloat16")]
    assert kernels_for("8.0", ["triton"], shapes=wide) == TRITON._replace(attention="xla")
    assert "for attention: with these types it takes heads of up to 512, not 640" in caplog.text


def test_a_card_with_no_kernel_gets_xla_unless_pallas_was_named(kernels_for, caplog):
    reason = "needs compute capability 8.0, and this GPU has 7.5"
    assert kernels_for("7.5", ["mosaic", "triton"]) == "xla"
    assert reason in caplog.text
    with pytest.raises(JaxllmError, match=f"--backend pallas is unavailable: .*{reason}"):
        kernels_for("7.5", ["mosaic", "triton"], "pallas")


def test_the_interpreter_is_refused_by_a_jax_that_has_no_dialect_for_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr(gpu_select, "OLDEST_INTERPRETER", (9, 0, 0))
    with pytest.raises(JaxllmError, match=r"has no Triton backend.*needs jax 9.0.0 or later"):
        select_backend("pallas-interpret")


def test_batch_invariance_is_given_or_refused(kernels_for, checkpoint, monkeypatch):
    assert select_backend("cpu", batch_invariant=True).batch_invariant
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        with pytest.raises(JaxllmError, match="--batch-invariant needs cpu or pallas, not xla"):
            jaxllm.load(checkpoint, backend="xla")
    assert kernels_for("9.0", ["mosaic", "triton"], batch_invariant=True) == MOSAIC
    assert kernels_for("8.0", ["mosaic"], batch_invariant=True) == MOSAIC._replace(float8="xla")
    with pytest.raises(JaxllmError, match=r"--batch-invariant is unavailable: .* no mosaic"):
        kernels_for("8.0", ["triton"], batch_invariant=True)


def refuse(*_, **__):
    raise RuntimeError("ptxas exited with 255\nand a long trace")


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("module", "name", "broken", "operation", "report"),
    [
        (softmax, "LOG2_E", 1.44, "attention", "what reshape_and_cache wrote was off by"),
        (blocks, "reshape_and_cache", lambda pool, *_, **__: pool + jnp.nan, "cache", "gave NaN"),
        (blocks, "copy_blocks", lambda pool, *_, **__: pool, "cache", "copy_blocks was off by"),
        (sample, "_passing", lambda *_: jnp.int32(0), "sample", "sample was off by"),
        (experts, "multiply", lambda tiles, *_, **__: tiles, "experts", "experts was off by"),
        (blocks, "reshape_and_cache", refuse, "cache", "alone: ptxas exited with 255\n"),
    ],
)
def test_a_faulty_kernel_is_named_and_the_others_are_kept(
    pretend, monkeypatch, caplog, module, name, broken, operation, report
):
    pretend()
    monkeypatch.setattr(module, name, broken)
    jax.clear_caches()
    shapes = [
        dataclasses.replace(one, routing=Routing(2, True) if module is experts else None)
        for one in SMALL
    ]
    assert select_backend("auto", shapes).kernels == TRITON._replace(**{operation: "xla"})
    assert f"Not using the triton kernel for {operation}" in caplog.text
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
    assert 'pip install "jax[cuda13]"' in caplog.text
    with pytest.raises(JaxllmError, match=r"needs an NVIDIA GPU.*jax\[cuda13\]"):
        select_backend("pallas")


@dataclasses.dataclass(frozen=True)
class Outside(XlaBackend):
    name = "outside"


class Wrong(Outside):
    def soft_cap(self, x, cap, live):
        return x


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


@pytest.mark.slow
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
    assert "soft_cap was off by" in caplog.text
    with pytest.raises(JaxllmError, match=r"--backend outside is unavailable: .*soft_cap was off"):
        select_backend("outside", SMALL)


@pytest.mark.parametrize(
    ("function", "reason"), [("decline", "does not run on the device"), ("refuse", "ptxas exited")]
)
def test_one_that_declines_or_fails_is_an_error_only_when_asked_for(register, function, reason):
    register(function)
    assert select_backend("auto").name == "cpu"
    with pytest.raises(JaxllmError, match=reason):
        select_backend("outside")
