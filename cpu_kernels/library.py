"""Finds the compiled kernels, checks that they suit this jaxlib, and registers them with JAX."""

import ctypes
import functools
import re
from collections.abc import Iterable
from pathlib import Path

import jax

from jaxllm import cpu_kernels

FILE_NAME = "libjaxllm_kernels.so"
HANDLERS = (
    *("linear", "embed", "experts", "add_lora", "norm", "apply_rope", "activate", "soft_cap"),
    *("add", "allocate", "reshape_and_cache", "copy_blocks", "paged_attention", "causal_conv"),
    *("gated_delta_rule", "adjust", "sample", "gated_linear", "add_linear", "rope_and_cache"),
    *("route", "head_linear", "selective_scan", "pack_after"),
)
# These round the other side of a matmul to bfloat16: with a bfloat16 cache, or bfloat16 weights.
BFLOAT16_ATTENTION_ISAS = ("avx512_amx", "avx512_bf16", "amx_twin")
BFLOAT16_ISAS = (*BFLOAT16_ATTENTION_ISAS, "neon_bf16")


class KernelsUnavailableError(Exception):
    """The kernels cannot be used; the message says why and what to do."""


class Library:
    """The loaded kernels. Their settings hold for the whole process."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.jaxllm_isa_name.restype = ctypes.c_char_p
        #: The instruction sets that this processor runs, best first.
        self.isas: list[str] = [
            library.jaxllm_isa_name(i).decode() for i in range(library.jaxllm_num_isas())
        ]
        self.isa, self.num_threads = self.isas[0], 1
        self.pack = library.jaxllm_pack
        self.pack.argtypes = ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_void_p
        self.pack.restype = None
        #: Asks for huge pages, and for interleaving over the NUMA nodes, at an address.
        self.place = library.jaxllm_place
        self.place.argtypes, self.place.restype = (ctypes.c_void_p, ctypes.c_size_t), None

    def configure(self, isa: str, num_threads: int) -> None:
        self._library.jaxllm_use_isa(self.isas.index(isa))
        self._library.jaxllm_set_num_threads(num_threads)
        self.isa, self.num_threads = isa, num_threads

    def use_numa_nodes(self, nodes: Iterable[int]) -> None:
        """Interleaves later weights and caches over these nodes. With none, Linux chooses."""
        self._library.jaxllm_use_numa_nodes(ctypes.c_uint64(sum(1 << node for node in nodes)))

    def self_check(self) -> dict[str, float]:
        """Returns the relative error of each kernel that an instruction set may replace."""
        names = "linear", "quantized linear", "paged_attention"
        errors = (ctypes.c_float * len(names))()
        self._library.jaxllm_self_check(errors)
        return dict(zip(names, errors, strict=True))


@functools.cache
def load() -> Library:
    # An editable install spreads the package over the checkout and site-packages.
    paths = [Path(folder, FILE_NAME) for folder in cpu_kernels.__path__]
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise KernelsUnavailableError(
            "the C++ kernels were not built; install a C++17 compiler, then reinstall jaxllm"
        )
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailableError(f"{error}; reinstall jaxllm on this machine") from None

    # Registering a handler that is too new would stop JAX's whole CPU backend from starting.
    built, running = (library.jaxllm_ffi_major(), library.jaxllm_ffi_minor()), _jaxlib_ffi_version()
    if built[0] != running[0] or built > running:
        raise KernelsUnavailableError(
            f"the C++ kernels were built for XLA FFI {built[0]}.{built[1]}, and this jaxlib has "
            f"{running[0]}.{running[1]}; upgrade jax, or reinstall jaxllm with --no-build-isolation"
        )
    for name in HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxllm_{name}"))
        jax.ffi.register_ffi_target(f"jaxllm_{name}", handler, platform="cpu")
    return Library(library)


def _jaxlib_ffi_version() -> tuple[int, int]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(version["MAJOR"]), int(version["MINOR"])
