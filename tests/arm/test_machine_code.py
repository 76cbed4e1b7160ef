"""What the compilers make of the NEON tiles: every sum has a register, and none is spilled."""

import re
from pathlib import Path

import pytest

from tests.arm import toolchain

FLAGS = "-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-DJAXLLM_NEON"
DOTPROD = "-march=armv8.2-a+dotprod", "-DJAXLLM_NEON_DOTPROD"
# By a lane, where there is such a form.
MULTIPLY = re.compile(r"^\s+(?:(?:fmla|sdot)\s.*\]|sadalp\s)", re.M)
SPILL = re.compile(r"^\s+(?:ld|st)\w+\s+[qds]\d.*\[(?:sp|x29).*", re.M)
LABEL_OR_BRANCH = re.compile(r"^(?:\.L\w+:|\s+(?:b|b\.?(?!ic)\w\w|[ct]bn?z)\s).*", re.M)


@pytest.mark.parametrize("compiler", [toolchain.gcc, toolchain.clang], ids=["gcc", "clang"])
@pytest.mark.parametrize(
    ("flags", "floats"),
    [((), [24, 24, 24, 24, 24, 20, 20]), (DOTPROD, [])],
    ids=["plain", "dotprod"],
)
def test_the_tiles_keep_their_sums_in_registers(compiler, flags, floats):
    """A pass has no branch, and adds eight terms to each sum. A quantized row has two sums."""
    source, include = Path(__file__).with_name("tiles.cc"), toolchain.SOURCES / "src"
    assembly = toolchain.run(*compiler(), *FLAGS, *flags, "-I", include, "-S", source, "-o", "-")
    functions = re.findall(r"^(\w*(?:multiply_|attend_span)\w*):(.*?)\.size", assembly, re.M | re.S)
    found, quantized = [], 0
    for name, code in functions:
        runs = {run: len(MULTIPLY.findall(run)) for run in LABEL_OR_BRANCH.split(code)}
        least = 16 if "slabs" in name else 96
        passes = [run for run in runs if runs[run] >= least]
        assert not [line for run in passes for line in SPILL.findall(run)], name
        if "slabs" in name:
            quantized += bool(passes)
        else:
            found.append(max(runs.values()))
    assert (sorted(found), quantized) == (sorted(8 * sums for sums in floats), 3)


@pytest.mark.parametrize("compiler", [toolchain.gcc, toolchain.clang], ids=["gcc", "clang"])
def test_the_matrix_instructions_keep_their_blocks_in_registers(compiler):
    """There are six heights of bfloat16 tile, and more quantized formats."""
    source = toolchain.SOURCES / "src/mmla/kernels.cc"
    flags = *FLAGS, "-march=armv8.2-a+i8mm+bf16", "-DJAXLLM_ISA=neon_mmla"
    runs = LABEL_OR_BRANCH.split(toolchain.run(*compiler(), *flags, "-S", source, "-o", "-"))
    for instruction in "bfmmla", "smmla":
        passes = [run for run in runs if instruction in run]
        assert len(passes) >= 6
        assert not [line for run in passes for line in SPILL.findall(run)]
