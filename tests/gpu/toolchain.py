"""Compiles JAX functions to machine code for NVIDIA cards that are not there."""

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
from jax._src.pallas.triton import lowering as triton_lowering
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic_core
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from jaxlib.mlir import ir

from jaxllm.pallas_kernels.gpu_info import GpuInfo

LAUNCHES = "*thunk_sequence.txt"
OURS = re.compile(
    r"\.entry \w*(paged_attention|merge_parts|write_slots|copy_pairs|sample_row|"
    r"matmul|normalize|rotate_and_write|recurrence)"
)


@dataclass(frozen=True)
class Target:
    arch: str
    name: str
    gpu: GpuInfo
    shared_bytes: int  # the most that one program may ask for, from NVIDIA's programming guide

    @functools.cached_property
    def device(self):
        return self.devices(1)[0]

    def devices(self, count):
        major, minor = divmod(self.gpu.capability, 10)
        extension = "feature_extension: ACCELERATED_FEATURES" if self.arch.endswith("a") else ""
        config = f"""
            gpu_device_info {{
              threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
              shared_memory_per_block: 49152 shared_memory_per_block_optin: {self.shared_bytes}
              shared_memory_per_core: {self.shared_bytes + 1024}
              core_count: {self.gpu.cores} fpus_per_core: 128 clock_rate_ghz: 1.4
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              memory_bandwidth: 2000000000000 l2_cache_size: 41943040
              device_memory_size: 80000000000
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
            }}
            platform_name: "CUDA" device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 13 }}"""
        shape = f"1x1x{count}"
        return topologies.get_topology_desc(
            "t", "cuda", target_config=config, topology=shape
        ).devices


TARGETS = [
    Target("sm_80", "NVIDIA A100-SXM4-80GB", GpuInfo(80, 108), 166_912),
    Target("sm_89", "NVIDIA GeForce RTX 4090", GpuInfo(89, 128), 101_376),
    Target("sm_90a", "NVIDIA H100 80GB HBM3", GpuInfo(90, 132), 232_448),
]
BLACKWELL = [
    Target("sm_100a", "NVIDIA B200", GpuInfo(100, 148), 232_448),
    Target("sm_120a", "NVIDIA GeForce RTX 5090", GpuInfo(120, 170), 101_376),
]
HOPPER = TARGETS[-1]
# Mosaic compiles for one architecture in a process, so `make check-gpu` starts one for each.
ARCH = os.environ.get("JAXLLM_TEST_ARCH", HOPPER.arch)
MOSAIC_TARGET = next(target for target in TARGETS + BLACKWELL if target.arch == ARCH)


class Kernel:
    """One of our kernels, assembled by ptxas and disassembled again."""

    def __init__(self, target, path):
        binary = path.with_suffix(".cubin")
        report = run("ptxas", "-v", f"-arch={target.arch}", path, "-o", binary).stderr
        self.name = re.search(r"entry function '(\w+)'", report)[1]
        self.registers = int(re.search(r"Used (\d+) registers", report)[1])
        self.spilled_bytes = sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", report)))
        self.sass = run("nvdisasm", "--print-code", binary).stdout
        texts = "".join(file.read_text() for file in path.parent.glob(LAUNCHES))
        pattern = rf"kernel={self.name},.* shmem_bytes=(\d+)"
        if "mosaic" in self.name:
            texts = path.with_suffix(".mlir-passes.log").read_text()
            pattern = r"dynamic_shared_memory_size %c(\d+)"
        self.shared_bytes = int(re.search(pattern, texts)[1])

    @property
    def loops(self):
        """The instructions of each loop that multiplies matrices, the shortest first."""
        jumps = re.finditer(r"BRA.*`\((\.L_\w+)\)", self.sass)
        bodies = [self.sass[self.sass.index(f"{jump[1]}:") : jump.start()] for jump in jumps]
        bodies = sorted((body for body in bodies if "MMA" in body), key=len)
        return [re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)", body) for body in bodies]


@dataclass(frozen=True)
class Program:
    compiled: jax.stages.Compiled
    kernels: list[Kernel]
    launches: list[str]  # XLA's line for each, in order
    triton_modules: list[str]  # as Pallas wrote them


def run(name, *arguments):
    """Runs a CUDA program that its own PyPI package installed."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    path = next(path for folder in folders for path in Path(folder).glob(f"*/bin/{name}"))
    return subprocess.run([path, *arguments], check=True, capture_output=True, text=True)


def build(target, function, arguments, donated=(), options=None, mesh=None):
    """With a `mesh`, the arguments have their shardings already."""
    device = AbstractDevice(device_kind=target.name, num_cores=None, platform="gpu")
    context = mesh.abstract_mesh if mesh else AbstractMesh((), (), abstract_device=device)
    if mesh is None:
        sharding = jax.sharding.make_single_device_sharding(target.device)
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
        )
    capability = divmod(target.gpu.capability, 10)
    modules, lower_kernel = [], triton_lowering.lower_jaxpr_to_triton_module

    def record(*args, **kwargs):
        result = lower_kernel(*args, **kwargs)
        modules.append(str(result.module))
        return result

    serialize = mosaic_core._run_serde_pass

    def mark(module, **options):
        """Mosaic would not compile again, and so not dump, a kernel that an earlier build had."""
        module.operation.attributes["tests.build"] = ir.StringAttr.get(folder, module.context)
        return serialize(module, **options)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
        mock.patch.object(triton_lowering, "lower_jaxpr_to_triton_module", record),
        mock.patch.object(mosaic_utils, "_infer_arch", return_value=capability),
        mock.patch.object(mosaic_core, "_run_serde_pass", mark),
        use_abstract_mesh(context),
    ):
        traced = jax.jit(function, donate_argnums=donated).trace(*arguments)
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx", "xla_gpu_autotune_level": 0}
        compiled = traced.lower(lowering_platforms=("cuda",)).compile((options or {}) | dump)
        files = [path for path in Path(folder).glob("*.ptx") if OURS.search(path.read_text())]
        (launches,) = Path(folder).glob(LAUNCHES)
        kernels = [Kernel(target, path) for path in sorted(files)]
        return Program(compiled, kernels, launches.read_text().splitlines(), modules)
