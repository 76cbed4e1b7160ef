"""Decides whether a Metal plugin serves, and sets JAX up for it. Call it before JAX starts."""

import functools
import logging
import os
from collections.abc import Collection

import jax
from jax._src import xla_bridge

from jaxllm.errors import JaxllmError
from jaxllm.metal_plugin import discovery
from jaxllm.metal_plugin.plugins import PLUGINS, STAND_IN, Plugin
from jaxllm.ops.backend import AttentionShape
from jaxllm.ops.metal.backend import MetalBackend
from jaxllm.ops.self_check.check import find_fault_apart

log = logging.getLogger(__name__)

PLATFORMS = {plugin.platform for plugin in PLUGINS.values()}


def expected_plugin(name: str) -> Plugin | None:
    """Returns the plugin that `--backend name` would try."""
    if (mac := discovery.this_mac()) is None:
        return (discovery.chosen() or STAND_IN) if name == "metal" else None
    best = discovery.installed(mac)[:1] if name in ("auto", "metal") else []
    return next((found.plugin for found in best if not found.problem), None)


def describe_plugins() -> list[str]:
    """A line for each installed plugin, which says whether it fits. Only a Mac has any lines."""
    if (mac := discovery.this_mac()) is None:
        return []
    lines = [f"{f.plugin.package}: {f.problem or 'fits'}" for f in discovery.installed(mac)]
    return lines or ["no plugin"]


def start_metal(name: str, shapes: Collection[AttentionShape]) -> MetalBackend | None:
    """Returns the `metal` backend, if `--backend name` allows it and its self-check passes."""
    mac = discovery.this_mac()
    if mac and name not in ("auto", "metal"):
        if discovery.installed(mac):
            _limit_jax("cpu")
        return None
    if mac and not _set_up(mac, name):
        return None
    if (plugin := expected_plugin(name)) is None:
        return None
    if mac is None:
        log.warning("This is no Mac, so the metal backend runs on the CPU, which is slow")
    backend = MetalBackend(plugin.platform if mac else "cpu", plugin=plugin)
    reason = next(filter(None, map(backend.unsupported_reason, shapes)), None)
    fault = reason or _find_fault(backend, frozenset(shapes))
    if fault and name == "metal":
        raise JaxllmError(f"--backend metal is unavailable: {fault}")
    if reason:
        log.warning("Not using the backend %s: %s. It runs on the CPU", backend.describe(), fault)
    elif fault:
        log.warning(
            "NOT USING THE GPU. The backend %s does not work here: %s. The model runs on the CPU; "
            "`jaxllm doctor` prints what a bug report needs",
            backend.describe(),
            fault,
        )
    if mac:
        _limit_jax("cpu" if fault else f"{plugin.platform},cpu")
    return None if fault else backend


def _set_up(mac: discovery.Mac, name: str) -> bool:
    """Sets the environment for the best plugin, and returns whether JAX can start it."""
    found = discovery.installed(mac)
    if not found:
        level, reason = logging.INFO, f"no Metal plugin is installed; {discovery.advice(mac)}"
    elif found[0].problem:
        level, reason = logging.WARNING, found[0].problem
        _limit_jax("cpu")
    elif absence := _absence(found[0].plugin):
        level, reason = logging.WARNING, absence
    else:
        os.environ.update(discovery.environment(found[0].plugin))
        return True
    if name == "metal":
        raise JaxllmError(f"--backend metal is unavailable: {reason}")
    log.log(level, "Not using the GPU: %s", reason)
    return False


def _absence(plugin: Plugin) -> str | None:
    platforms = jax.config.values["jax_platforms"]
    if platforms and plugin.platform not in platforms.split(","):
        cause = "JAX_PLATFORMS" if os.environ.get("JAX_PLATFORMS") else "an earlier choice"
        return f"{cause} limits this process to {platforms}, without {plugin.platform}"
    if xla_bridge.backends_are_initialized() and plugin.platform not in xla_bridge.backends():
        return f"JAX has started without {plugin.package}; load the model before using JAX"
    return None


def _limit_jax(platforms: str) -> None:
    """Left alone, JAX would start every plugin that it finds. The user's own choice stands."""
    if not xla_bridge.backends_are_initialized() and not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", platforms)


@functools.cache
def _find_fault(backend: MetalBackend, shapes: frozenset[AttentionShape]) -> str | None:
    return find_fault_apart(backend, shapes) if shapes else None
