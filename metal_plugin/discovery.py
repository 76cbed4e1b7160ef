"""Finds the installed Metal plugins, and whether they fit this Mac, without starting JAX.

It reads only packages' metadata: a plugin that is loaded beside the wrong jax may crash.
"""

import os
import platform
import sys
from dataclasses import dataclass
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement

from jaxllm.errors import JaxllmError
from jaxllm.metal_plugin.plugins import PLUGINS, Plugin

CHOICE = "JAXLLM_METAL_PLUGIN"


class Mac(NamedTuple):
    macos: tuple[int, int]
    python: tuple[int, int]
    is_arm: bool  # false under Rosetta too


@dataclass(frozen=True)
class Found:
    plugin: Plugin
    problem: str | None  # why it cannot be used, and how to mend that


def this_mac() -> Mac | None:
    if platform.system() != "Darwin":
        return None
    # This reads the kernel's version, since macOS misstates its own to older programs.
    major, minor = map(int, platform.release().split(".")[:2])
    macos = major + 1 if major >= 25 else major - 9, minor
    return Mac(macos, sys.version_info[:2], platform.machine() == "arm64")


def chosen() -> Plugin | None:
    """Returns the plugin that the user has named, if any."""
    name = os.environ.get(CHOICE)
    if name and name not in PLUGINS:
        raise JaxllmError(f"{CHOICE} is {name!r}; it must be one of {', '.join(PLUGINS)}")
    return PLUGINS[name] if name else None


def installed(mac: Mac) -> list[Found]:
    """Lists the installed plugins, the best first. A chosen one leads, even if it is missing."""
    first = chosen()
    plugins = [p for p in PLUGINS.values() if p is first or version(p.package)]
    found = [Found(plugin, _problem(plugin, mac)) for plugin in plugins]
    return sorted(found, key=lambda one: (one.plugin is not first, bool(one.problem)))


def advice(mac: Mac) -> str:
    """Says how to get the best plugin that this Mac can have."""
    if not mac.is_arm:
        return "Metal plugins need Apple Silicon, and a Python that is built for arm64"
    fitting = [plugin for plugin in PLUGINS.values() if not _lack(plugin, mac)]
    if not fitting:
        return "the Metal plugins need a newer macOS"
    return f"{fitting[0].package} suits this Mac: {fitting[0].install_command}"


def environment(plugin: Plugin) -> dict[str, str]:
    """The variables to set before JAX starts. The user's own values stand."""
    return {name: value for name, value in plugin.environment if name not in os.environ}


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _problem(plugin: Plugin, mac: Mac) -> str | None:
    if lack := _lack(plugin, mac):
        return f"{plugin.package} needs {lack}; {advice(mac)}"
    for requirement in map(Requirement, plugin.requires):
        have = version(requirement.name)
        if not have or not requirement.specifier.contains(have, prereleases=True):
            state = f"{requirement.name} {have} is installed" if have else "it is not installed"
            return f"{requirement} is needed, and {state}; run: {plugin.install_command}"
    return None


def _lack(plugin: Plugin, mac: Mac) -> str | None:
    """Names a requirement that the Mac lacks, and that no package can supply."""
    if not mac.is_arm:
        return "an arm64 Python"
    for name, have, least in (
        ("macOS", mac.macos, plugin.macos),
        ("Python", mac.python, plugin.python),
    ):
        if have < least:
            return f"{name} {least[0]}.{least[1]}, and this is {have[0]}.{have[1]}"
    return None
