import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxllm.ops.memory import FRACTION, MemoryPolicy, reserving
from jaxllm.ops.metal.memory import UnifiedMemory

# Prints the options that JAX would give its CUDA plugin, at the moment when it starts.
PROBE = """
import os
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
from jaxllm.ops.memory import reserving
with reserving(0.85) as reserved:
    print(options()["memory_fraction"] if reserved else "")
print(reserved, os.environ.get("XLA_CLIENT_MEM_FRACTION"))
"""


@pytest.mark.parametrize(
    ("chosen", "printed"), [({}, "0.85 True None"), ({FRACTION: "0.3"}, "False 0.3")]
)
def test_jax_reserves_the_share_that_was_asked_for_unless_the_user_chose_one(chosen, printed):
    output = subprocess.check_output([sys.executable, "-c", PROBE], env=os.environ | chosen)
    assert output.decode().split() == printed.split()


def test_a_running_jax_keeps_its_reservation_and_the_engine_takes_a_share_of_the_rest():
    jax.devices()
    with reserving(0.5) as reserved:
        assert not reserved
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 1000, "bytes_in_use": 200})
    assert MemoryPolicy().usable_bytes([card], 0.5) == 400


def unsupported():
    raise RuntimeError("UNIMPLEMENTED")


@pytest.mark.parametrize(
    ("stats", "available", "usable"),
    [(unsupported, 900, 800), (unsupported, 500, 500), (lambda: {"bytes_limit": 850}, 900, 850)],
)
def test_unified_memory_is_what_both_the_system_and_the_gpu_allow(
    monkeypatch, stats, available, usable
):
    monkeypatch.setattr("jaxllm.host.available_memory", lambda: available)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1200))
    assert UnifiedMemory().usable_bytes([SimpleNamespace(memory_stats=stats)], 1) == usable
