"""Compiles the engine's programs side by side, or loads them as an earlier start left them.

JAX's own cache is keyed by a program's lowered text, and tracing and lowering are most of a warm
start. So if the backend asks for it, whole executables are kept under a key that needs no trace.
"""

import contextlib
import functools
import hashlib
import importlib
import logging
import os
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import flax
import jax
import jaxlib.version
from jax.experimental import serialize_executable

from jaxllm import host
from jaxllm.models import interceptors
from jaxllm.models.decoder import Decoder
from jaxllm.progress import progress
from jaxllm.runner.compile_cache import bypassing_jax_cache, note_failure

log = logging.getLogger(__name__)

Compiled = jax.stages.Compiled
Name = TypeVar("Name")


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    donated: tuple[int, ...] = ()

    def lower(self, options: dict[str, Any] | None = None) -> jax.stages.Lowered:
        jitted = jax.jit(self.function, donate_argnums=self.donated, compiler_options=options)
        with interceptors.only():  # or the engine would keep a caller's interceptors for good
            return jitted.lower(*self.arguments)


def compile_programs(
    programs: Mapping[Name, Program], model: Decoder, settings: Mapping[Name, Any]
) -> dict[Name, Compiled]:
    """Traces on this thread while others compile.

    A program must be decided by its name, its arguments, the model and any `settings` for it.
    """
    backend, names = model.backend, list(programs)
    threads = min(host.available_cores(), backend.policy.compile_threads)
    pool, jobs = ThreadPoolExecutor(threads), list[Future[Compiled]]()
    files = {name: _file(model, settings.get(name), name, programs[name]) for name in names}
    loads = {name: pool.submit(_load, file, model) for name, file in files.items() if file}

    def start(name: Name) -> Future[Compiled]:
        load: Any = loads.get(name)
        if load and load.result():
            return load  # type: ignore[no-any-return]
        return pool.submit(_compile, programs[name].lower(backend.compiler_options()), files[name])

    try:
        for index in progress(range(len(names)), "Warming up"):
            jobs += map(start, names[len(jobs) : index + threads + 1])
            jobs[index].result()
    finally:
        pool.shutdown(cancel_futures=True)
    return {name: job.result() for name, job in zip(names, jobs, strict=True)}


def _file(model: Decoder, settings: Any, name: Any, program: Program) -> Path | None:
    """Where the executable is kept. The key cannot cover the code of a user's own family."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    parts = model, model.config, model.backend
    is_ours = all(type(part).__module__.startswith("jaxllm.") for part in parts)
    is_wanted = model.backend.policy.keeps_executables and model.mesh is None
    if not (is_ours and is_wanted and folder and jax.config.values["jax_enable_compilation_cache"]):
        return None
    if not Path(folder).is_dir():  # a bucket, which only JAX can write to
        return None
    device = _device(model)
    arrays, tree = jax.tree.flatten(program.arguments)
    facts = (
        (_source_hash(), jax.__version__, jaxlib.version.__version__, flax.__version__),
        (
            device.device_kind,
            device.id,
            device.client.platform_version,
            os.environ.get("XLA_FLAGS"),
            host.cpu_features() if device.platform == "cpu" else None,
        ),
        sorted(jax.config.values.items()),
        (type(model), model.config, model.backend, model.dtype, settings),
        (name, tree, [(x.shape, x.dtype) for x in arrays], program.donated),
    )
    return Path(folder, f"program-{hashlib.sha256(repr(facts).encode()).hexdigest()}")


@functools.cache
def _source_hash() -> str:
    names = "jaxllm", "jaxllm.cpu_kernels", "jaxllm.pallas_kernels"  # apart, in an editable install
    packages = map(importlib.import_module, names)
    folders = [Path(str(package.__file__)).parent for package in packages]
    files = sorted({file for folder in folders for file in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _device(model: Decoder) -> Any:
    return jax.local_devices(backend=model.backend.platform)[0]


def _load(file: Path, model: Decoder) -> Compiled | None:
    device = _device(model)
    try:
        executable, inputs, outputs = pickle.loads(file.read_bytes())
        loaded: Compiled = serialize_executable.deserialize_and_load(
            executable, inputs, outputs, backend=device.client, execution_devices=[device]
        )
    except Exception as error:  # it is absent, or a full disk cut it short
        log.debug("The program %s is compiled anew: %s", file.name, error)
        return None
    return loaded


def _compile(lowered: jax.stages.Lowered, file: Path | None) -> Compiled:
    if file is None:
        return lowered.compile()
    with bypassing_jax_cache():  # an executable from there loses its code if it is serialized again
        compiled = lowered.compile()
    partial = file.with_suffix(f".{os.getpid()}")
    try:
        partial.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
        partial.replace(file)
    except Exception as error:
        note_failure(error)
        with contextlib.suppress(OSError):
            partial.unlink()
    return compiled
