"""What an install on a Mac would get."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jaxllm.metal_plugin.plugins import PLUGINS

PROJECT = Path(__file__).parents[2] / "pyproject.toml"


def resolve(macos, python, *options):
    """From wheels alone, since a user has no way to build jaxlib or a plugin."""
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", PROJECT, "--no-annotate"]
    command += ["--no-header", "--only-binary=:all:", "--python-platform=aarch64-apple-darwin"]
    command += ["--python-version={}.{}".format(*python), *options]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "{}.{}".format(*macos), "UV_NATIVE_TLS": "1"}
    return dict(
        line.split("==") for line in subprocess.check_output(command, env=env).decode().split()
    )


@pytest.mark.parametrize("extra", ["jax-metal", "jax-graft", "jax-mps"])
def test_an_extra_resolves_to_versions_that_discovery_accepts(extra):
    plugin = PLUGINS[extra]
    extras = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]
    assert tuple(extras[extra]) == plugin.requires
    versions = resolve(plugin.macos, plugin.python, "--extra", extra)
    for requirement in map(Requirement, plugin.requires):
        assert versions[requirement.name] in requirement.specifier


def test_a_plain_install_has_a_recent_jax_and_no_plugin():
    versions = resolve((13, 0), (3, 11))
    assert versions["jax"] in Requirement("jax>=0.10.2").specifier
    assert not versions.keys() & PLUGINS.keys()
