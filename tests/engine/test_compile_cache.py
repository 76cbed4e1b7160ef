"""The compile cache on a disk that is full, or once was."""

import errno
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.models.families import build_model
from jaxllm.ops.policy import HOST
from jaxllm.ops.xla import XlaBackend
from jaxllm.runner.compile_cache import persistent_compile_cache
from jaxllm.runner.compiling import Program
from jaxllm.runner.programs import Programs
from tests import tiny
from tests.helpers import sizes_of


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Compiles one program as a new process would. Returns whether the cache had it."""
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(tmp_path))
    events = []

    def listen(name, **_):
        events.append(name)

    def compile_once():
        events.clear()
        with warnings.catch_warnings(action="error"), persistent_compile_cache():
            assert jax.jit(lambda x: x * 3 + 1)(np.float32(2)) == 7
        return "/jax/compilation_cache/cache_hits" in events

    jax.monitoring.register_event_listener(listen)
    yield compile_once
    jax.monitoring.unregister_event_listener(listen)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_an_entry_that_was_cut_short_is_replaced(start, tmp_path, kept):
    assert [start(), start()] == [False, True]
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert [start(), start()] == [False, True]


def test_a_full_disk_gets_one_line_in_the_log_and_leaves_no_entry(start, tmp_path, caplog):
    def fill(file, data):
        Path(file).touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(jax._src.path.Path(tmp_path)), "write_bytes", fill)
        assert not start()
    assert [f"{tmp_path}: No space left" in line for line in caplog.messages] == [True]
    assert not list(tmp_path.iterdir())
    assert [start(), start()] == [False, True]


def test_a_warm_start_lowers_nothing_unless_what_decides_a_program_has_changed(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(tmp_path))
    lowered, lower = [], Program.lower
    monkeypatch.setattr(Program, "lower", lambda *given: lowered.append(1) or lower(*given))
    model, params, _ = jaxllm.load(checkpoint, backend="cpu")

    def start(model):
        lowered.clear()
        llm = jaxllm.LLM(model, params, max_num_batched_tokens=1, num_blocks=4)
        (result,) = llm.generate([5, 9], jaxllm.SamplingParams(temperature=0, logprobs=0))
        return len(lowered), result.outputs[0].cumulative_logprob

    count, logprob = start(model)
    assert start(model) == (0, logprob)
    file = next(tmp_path.glob("program-*"))
    file.write_bytes(file.read_bytes()[:100])
    assert start(model) == (1, logprob)
    assert start(model) == (0, logprob)
    for file in tmp_path.glob("program-*"):  # as after an upgrade, which JAX's own cache outlives
        file.unlink()
    assert [start(model), start(model)] == [(count, logprob), (0, logprob)]
    # The arrays have the same shapes.
    other_count, other = start(model.clone(config=replace(model.config, rms_norm_eps=0.5)))
    assert (other_count, other == logprob) == (count, False)


def test_another_processor_gets_executables_of_its_own(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(tmp_path))
    model, params, _ = jaxllm.load(checkpoint, backend="cpu")
    programs = Programs(model, params, sizes_of(model.cache_layout(16, "float32"), 4, 32, 1, 1))
    for features in ("x86_64 avx2", "x86_64 avx2 avx512f"):
        monkeypatch.setattr("jaxllm.host.cpu_features", lambda features=features: features)
        with persistent_compile_cache():
            programs.compile({("set_table", 0): programs.set_table()})
    assert len(list(tmp_path.glob("program-*"))) == 2


def test_adapters_of_one_shape_on_other_modules_have_other_executables(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(XlaBackend, "policy", replace(HOST, keeps_executables=True))
    model = build_model(tiny.BASE | {"num_hidden_layers": 1}, XlaBackend())
    sizes = sizes_of(model.cache_layout(16, "float32"), 4, 32, 1, 1)
    stacks = {"down": np.zeros((1, 2, 72), "f4"), "up": np.zeros((1, 2, 24), "f4")}
    for target in ("k_proj", "v_proj"):
        adapters = {"layers_0": {"self_attn": {target: stacks}}}
        programs = Programs(model, model.param_shapes(), sizes, adapters)
        with persistent_compile_cache():
            programs.compile({("forward", 1): programs.forward(1)})
    assert len(list(tmp_path.glob("program-*"))) == 2
