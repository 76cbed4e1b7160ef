"""From a model's name and the options to a warm engine. What can fail cheaply is tried first."""

import logging

import jax
import jax.numpy as jnp

from jaxllm.checkpoint import weights
from jaxllm.checkpoint.settings import Settings
from jaxllm.checkpoint.source import open_source
from jaxllm.engine.compile_cache import persistent_compile_cache
from jaxllm.engine.device import Device, start_jax
from jaxllm.engine.engine import Engine
from jaxllm.engine.huge_pages import HugePages
from jaxllm.engine.memory import Plan, gigabytes, plan_memory
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import RequestFactory
from jaxllm.engine.runner import Runner
from jaxllm.errors import JaxllmError, RequestError
from jaxllm.models.families import build_model
from jaxllm.ops.select import select_backend
from jaxllm.ops.xla import XlaBackend
from jaxllm.scheduler.block_pool import BlockPool
from jaxllm.scheduler.params import SamplingParams
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.text.tokenizer import FILES, Tokenizer

log = logging.getLogger(__name__)


def start_engine(name: str, options: EngineOptions) -> Engine:
    source = open_source(name, options.revision, options.hf_token_path)
    settings = Settings.read(source)
    reserved = start_jax(options.gpu_memory_utilization)
    model = build_model(settings.config, XlaBackend())  # until its shapes have chosen a backend
    for file in FILES:
        source.fetch(file)
    tokenizer = Tokenizer(source.folder, options.chat_template)
    eos_ids = frozenset(i for i in (*settings.eos_ids, tokenizer.eos_id) if i is not None)
    defaults = _sampling_defaults(settings, options)

    # The plan comes before the download, unless only the tensors can tell their type.
    shapes = model.param_shapes()
    dtype = settings.dtype if options.dtype == "auto" else options.dtype
    dtype = dtype or weights.stored_dtype(weights.find_tensors(source, shapes))
    dtypes = jnp.dtype(options.cache_dtype(dtype)), jnp.dtype(dtype)
    with persistent_compile_cache():
        backend = select_backend(
            options.backend, model.attention_shapes(options.block_size, *dtypes)
        )
        log.info("Backend: %s", backend.describe())
        model, platform = model.clone(backend=backend), backend.platform
        with jax.default_device(jax.devices(platform)[0]):
            share = 1 if reserved and platform == "gpu" else options.gpu_memory_utilization
            plan = plan_memory(model, shapes, dtype, options, Device.measure(platform, share))
            tensors = weights.find_tensors(source, shapes)
            _log_plan(plan, dtype)
            pages = HugePages(platform)
            params = weights.load_params(tensors, dtype, lambda w: pages.adopt(backend.prepare(w)))
            runner = Runner(model, params, plan)
    scheduler = Scheduler(
        BlockPool(plan.num_blocks + 1, plan.max_idle_blocks),
        plan.block_size,
        plan.max_num_seqs,
        plan.max_num_batched_tokens,
        options.enable_prefix_caching,
    )
    vocab_size = model.config.vocab_size
    requests = RequestFactory(tokenizer, vocab_size, plan.max_model_len, eos_ids, defaults)
    return Engine(requests, scheduler, runner)


def _sampling_defaults(settings: Settings, options: EngineOptions) -> SamplingParams:
    defaults = settings.sampling_defaults if options.generation_config == "auto" else {}
    if defaults:
        listed = ", ".join(f"{name}={value}" for name, value in defaults.items())
        log.info("Sampling defaults: %s (--generation-config vllm turns them off)", listed)
    try:
        return SamplingParams(**defaults)
    except RequestError as error:
        raise JaxllmError(f"generation_config.json: {error}") from None


def _log_plan(plan: Plan, dtype: str) -> None:
    log.info(
        f"Weights: {gigabytes(plan.weight_bytes)} in {dtype}. Context: {plan.max_model_len:,} "
        f"tokens. Cache: {plan.num_blocks * plan.block_size:,} tokens, "
        f"{gigabytes(plan.num_blocks * plan.block_bytes)} when full."
    )
