"""The sources compile and link for arm64 macOS. Nothing here can run the result."""

import pytest

from tests.arm import toolchain

pytestmark = pytest.mark.slow  # zig is a large download, and first compiles its libc++

MACH_O_ARM64 = bytes.fromhex("cffaedfe0c000001")
ASKS_FOR_QOS = b"_pthread_set_qos_class_self_np"


@pytest.mark.parametrize(
    ("name", "symbol"), [("thread_pool.cc", ASKS_FOR_QOS), ("dispatch.cc", b"neon_dotprod")]
)
def test_the_files_that_depend_on_the_system_compile(tmp_path, name, symbol):
    flags = "-std=c++17", "-Wall", "-Wextra", "-Werror", "-DJAXLLM_HAS_NEON_DOTPROD"
    source, target = toolchain.SOURCES / "src" / name, tmp_path / "object.o"
    toolchain.run(*toolchain.clang_for_macos(), *flags, "-c", source, "-o", target)
    assert target.read_bytes().startswith(MACH_O_ARM64)
    assert symbol in target.read_bytes()


def test_the_whole_library_builds(tmp_path):
    library = toolchain.build(
        tmp_path,
        toolchain.clang_for_macos(),
        "CMAKE_SYSTEM_NAME=Darwin",
        "CMAKE_SYSTEM_PROCESSOR=x86_64",  # what CMake sees under Rosetta
        "CMAKE_INSTALL_NAME_TOOL=false",  # required, but not used
        "CMAKE_MODULE_LINKER_FLAGS=-shared",  # zig's linker makes no bundles
    ).read_bytes()
    assert library.startswith(MACH_O_ARM64)
    for symbol in b"_jaxllm_linear", b"neon_dotprod", ASKS_FOR_QOS:
        assert symbol in library
