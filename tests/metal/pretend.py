"""A Mac with jax-metal, as far as a process can tell: the plugin's "GPU" is a second CPU client."""

SITE = """
from jaxllm.metal_plugin import discovery
discovery.this_mac = lambda: discovery.Mac((15, 1), (3, 11), True)
"""

PLUGIN = """
import os
from jax._src import xla_bridge
from jaxllm.ops.metal.backend import MetalBackend

FAULT = os.environ.get("FAULT")

def client():
    print("Metal device set to: a stand-in", end="")
    if FAULT == "start" or os.environ.get("ENABLE_PJRT_COMPATIBILITY") != "1":
        os.abort()
    return xla_bridge.make_cpu_client()

def initialize():
    xla_bridge.register_backend_factory("METAL", client, priority=500, fail_quietly=False)
    if FAULT == "sample":
        MetalBackend.sample = lambda *_: os.abort()
    if FAULT == "rotate":
        MetalBackend.apply_rope = lambda _, queries, keys, *__: (queries, keys)
"""


def be_a_mac(folder, monkeypatch, version="0.1.1"):
    """For the processes that are started from now on."""
    info = folder / f"jax_metal-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: jax-metal\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[jax_plugins]\nmetal_plugin = pretend_metal\n")
    (folder / "pretend_metal.py").write_text(PLUGIN)
    (folder / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", str(folder))
