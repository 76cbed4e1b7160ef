"""The compile cache on a disk that is full, or once was."""

import errno
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxllm.runner.compile_cache import persistent_compile_cache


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
