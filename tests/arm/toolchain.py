"""Cross-compiles the kernels for aarch64, through their own CMakeLists.txt."""

import importlib.util
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxllm.cpu_kernels.library import FILE_NAME

SOURCES = Path(__file__).parents[2] / "cpu_kernels"
SYSROOT = "/usr/aarch64-linux-gnu"
PACKAGES = {
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "clang++": "clang",
    "cmake": "cmake",
    "make": "make",
    "qemu-aarch64": "qemu-user",
}


def tool(name):
    path = shutil.which(name)
    if path is None:
        pytest.fail(f"{name} is missing; install the Debian package {PACKAGES[name]}", False)
    return path


def gcc():
    return [tool("aarch64-linux-gnu-g++")]


def clang():
    gcc()  # whose headers, libraries and linker clang uses
    return [tool("clang++"), "--target=aarch64-linux-gnu"]


def clang_for_macos():
    """Zig's, which is recent, and comes with macOS's headers, libc++ and a Mach-O linker."""
    package = importlib.util.find_spec("ziglang")
    if package is None:
        pytest.fail(f"zig is missing; run {sys.executable} -m pip install ziglang", False)
    zig = str(Path(package.origin).with_name("zig"))
    return [zig, "c++", "-target", "aarch64-macos", "-g0", "-fno-sanitize=undefined"]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def build(folder, compiler, *settings):
    """The library. Optimizing takes most of the time, so two parts that are not NEON go without."""
    script = folder / "c++"
    script.write_text(
        '#!/bin/sh\ncase "$*" in *ISA=portable*|*ffi.cc) set -- "$@" -O0;; esac\n'
        f'exec {shlex.join(compiler)} "$@"\n'
    )
    script.chmod(0o755)
    settings += (
        f"CMAKE_CXX_COMPILER={script}",
        f"CMAKE_MAKE_PROGRAM={tool('make')}",
        "CMAKE_BUILD_TYPE=Release",
        "CMAKE_CXX_FLAGS=-Werror",
        f"XLA_INCLUDE_DIR={jax.ffi.include_dir()}",
    )
    cmake = tool("cmake")
    run(cmake, "-S", SOURCES, "-B", folder, "-GUnix Makefiles", *(f"-D{s}" for s in settings))
    run(cmake, "--build", folder, "--parallel", "2")
    run(cmake, "--install", folder, "--prefix", folder / "wheel")
    return folder / "wheel/jaxllm/cpu_kernels" / FILE_NAME
