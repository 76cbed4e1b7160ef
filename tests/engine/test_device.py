import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxllm.engine.device import FRACTION, Device, start_jax

# Prints the options that JAX would give its CUDA plugin, at the moment when it starts.
PROBE = """
import os, jax
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
from jaxllm.engine.device import start_jax
jax.default_backend = lambda: print(options().get("memory_fraction")) or "gpu"
print(start_jax(0.85), os.environ.get("XLA_CLIENT_MEM_FRACTION"))
"""


@pytest.mark.parametrize(
    ("chosen", "printed"), [({}, "0.85 True None"), ({FRACTION: "0.3"}, "False 0.3")]
)
def test_jax_reserves_the_share_that_was_asked_for_unless_the_user_chose_one(chosen, printed):
    output = subprocess.check_output([sys.executable, "-c", PROBE], env=os.environ | chosen)
    assert output.decode().split() == printed.split()


def test_a_running_jax_keeps_its_reservation_and_the_engine_takes_a_share_of_the_rest(monkeypatch):
    jax.devices()
    assert not start_jax(0.5)
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 1000, "bytes_in_use": 200})
    monkeypatch.setattr(jax, "devices", lambda platform: [card])
    assert Device.measure("gpu", 0.5) == Device(False, 400)
