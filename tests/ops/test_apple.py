"""Which Metal plugin is taken, and what is said when none can be."""

import logging
import platform

import jax
import pytest

from jaxllm import JaxllmError
from jaxllm.metal_plugin import discovery
from jaxllm.ops.metal import select as apple
from jaxllm.ops.select import select_backend

OLD = {"jax": "0.5.0", "jaxlib": "0.5.0", "flax": "0.10.4"}
NEW = {"jax": "0.11.2", "jaxlib": "0.11.2", "flax": "0.12.12"}
ALL = {"jax-metal": "0.1.1", "jax-graft": "0.0.5", "jax-mps": "0.11.1", "metaljax": "0.11.9"}


@pytest.fixture
def mac(monkeypatch):
    def mac(packages, macos=(15, 0), python=(3, 12), is_arm=True):
        monkeypatch.setattr(discovery, "this_mac", lambda: discovery.Mac(macos, python, is_arm))
        monkeypatch.setattr(discovery, "version", packages.get)

    jax.devices()
    return mac


@pytest.mark.parametrize(("kernel", "macos"), [("23.4.0", (14, 4)), ("25.1.0", (26, 1))])
def test_the_version_of_macos_comes_from_its_kernel(monkeypatch, kernel, macos):
    for name, value in (("system", "Darwin"), ("release", kernel), ("machine", "arm64")):
        monkeypatch.setattr(platform, name, lambda value=value: value)
    assert discovery.this_mac()[::2] == (macos, True)


@pytest.mark.parametrize(
    ("packages", "macos", "expected"),
    [
        (ALL | NEW, (26, 0), "jax-graft"),
        (ALL | NEW, (15, 0), "jax-mps"),
        (ALL | OLD, (26, 0), "jax-metal"),
        ({"metaljax": "0.11.9"} | NEW, (14, 0), "metaljax"),
    ],
)
def test_the_best_plugin_that_fits_is_taken(mac, packages, macos, expected):
    mac(packages, macos)
    assert apple.expected_plugin("auto").package == expected
    assert apple.expected_plugin("cpu") is None


def test_the_user_may_choose_another(mac, monkeypatch):
    mac(ALL | NEW)
    monkeypatch.setenv("JAXLLM_METAL_PLUGIN", "metaljax")
    assert apple.expected_plugin("auto").package == "metaljax"
    monkeypatch.setenv("JAXLLM_METAL_PLUGIN", "mlx")
    with pytest.raises(JaxllmError, match="must be one of jax-graft, jax-mps"):
        select_backend("auto")


@pytest.mark.parametrize(
    ("packages", "machine", "message"),
    [
        (NEW, {}, 'jax-mps suits this Mac: pip install "jax-mps>=0.11.1,<0.12" "jax>=0.11,<0.12"'),
        (
            NEW | {"jax-metal": "0.1.1"},
            {},
            'jax 0.11.2 is installed; run: pip install "jax-metal==0.1.1" "jax==0.5.0" '
            '"jaxlib==0.5.0" "flax==0.10.4"',
        ),
        (OLD | {"jax-metal": "0.1.1", "flax": "0.12.8"}, {}, "flax==0.10.4 is needed"),
        (NEW | {"jax-mps": "0.11.1", "flax": "0.10.4"}, {}, "flax>=0.12.8 is needed"),
        (NEW | {"jax-graft": "0.0.5"}, {}, "needs macOS 26.0, and this is 15.0; jax-mps suits"),
        (OLD | ALL, {"macos": (13, 6)}, "the Metal plugins need a newer macOS"),
        (OLD | ALL, {"is_arm": False}, "a Python that is built for arm64"),
        (NEW | ALL, {}, "without"),
    ],
)
def test_a_mac_that_cannot_use_its_gpu_is_told_why(mac, caplog, packages, machine, message):
    caplog.set_level(logging.INFO, "jaxllm")
    mac(packages, **machine)
    assert select_backend("auto").name == "cpu"
    assert message in caplog.text
    with pytest.raises(JaxllmError, match="--backend metal is unavailable") as error:
        select_backend("metal")
    assert message in str(error.value)
