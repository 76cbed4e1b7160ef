"""From a model and the options to a warm engine. What can fail cheaply is tried first."""

import logging
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.checkpoint import matching, weights
from jaxllm.checkpoint.opening import Checkpoint, with_backend
from jaxllm.checkpoint.preparing import (
    Preparer,
    adopt_params,
    check_params,
    map_weights,
    prepare,
    weight_dtype,
    weight_specs_of,
)
from jaxllm.checkpoint.settings import Settings
from jaxllm.checkpoint.source import FolderSource, Source
from jaxllm.collector import collecting_rarely
from jaxllm.distributed.cluster import Cluster
from jaxllm.distributed.sharding import MODEL
from jaxllm.engine import ranks
from jaxllm.engine.adapters import AdapterStore
from jaxllm.engine.draft_source import DraftSource
from jaxllm.engine.engine import Engine
from jaxllm.errors import ArgumentError
from jaxllm.files import read_json
from jaxllm.images.reader import ImageReader
from jaxllm.images.sources import MediaAccess
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.weight_specs import describe_weight_specs, num_bytes
from jaxllm.ops.memory import reserving
from jaxllm.options import EngineOptions
from jaxllm.request.defaults import sampling_defaults
from jaxllm.request.factory import RequestFactory
from jaxllm.request.rope_lengths import RopeLengths
from jaxllm.runner.compile_cache import persistent_compile_cache
from jaxllm.runner.devices import check_parallel_size, find_mesh
from jaxllm.runner.drafting import DraftingRunner
from jaxllm.runner.images import longest_span
from jaxllm.runner.memory import MemoryPlan, gigabytes, plan_memory
from jaxllm.runner.pooling import PoolingRunner
from jaxllm.runner.programs import step_planner
from jaxllm.runner.runner import Runner
from jaxllm.runner.sampling import SamplingRunner
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.text.tokenizer import FILES, Tokenizer
from jaxllm.text.wordpiece import WORDPIECES

log = logging.getLogger(__name__)

MakeRunner = Callable[[Params], Runner]
Load = Callable[[MakeRunner], Runner]  # reads the weights into a new runner
Trees = Mapping[str, Any] | None  # adapters as pytrees, for the AdapterStore


@collecting_rarely()
def start_engine(
    name: str, options: EngineOptions, cluster: Cluster | None = None, adapters: Trees = None
) -> Engine:
    """For a hub id, a folder or a GGUF file."""
    if cluster:
        cluster.agree(ranks.settings(options, cluster.size))
    found = Checkpoint.open(
        name,
        options.dtype,
        options.revision,
        options.hf_token_path,
        options.chat_template,
        images=options.images,
        overrides=options.parsed("hf_overrides"),
    )
    if cluster:
        cluster.agree(ranks.description(found.model))

    def find_params(model: Decoder, weight_specs: Params) -> Load:
        parameters = found.parameters()
        if cluster:
            cluster.agree({"their weights": ranks.checksum(ranks.sample(parameters))})
        return partial(_load, model, parameters, weight_specs)

    find_weight_specs = partial(found.weight_specs, quantization=options.quantization)
    model, generation = found.model, {}
    if options.generation_config == "auto":
        generation = Settings.read(FolderSource("", model.origin())).generation
    defaults = _defaults(model, generation, options)
    return _start(
        model,
        find_weight_specs,
        find_params,
        found.tokenizer,
        options,
        defaults,
        0,
        cluster,
        found.source,
        adapters,
    )


def start_loaded_engine(
    model: Decoder,
    params: Params,
    tokenizer: Tokenizer | None,
    options: EngineOptions,
    adapters: Trees = None,
) -> Engine:
    """For what `jaxllm.load` gave. "auto" keeps its backend, and the parameters' type.

    As in `generate`, the checkpoint's sampling defaults do not apply to the caller's parameters.
    """
    check_params(model, params)
    if options.mm_processor_kwargs:
        raise ArgumentError(
            "a loaded model has its image processor; give mm_processor_kwargs to load"
        )
    if options.hf_overrides:
        raise ArgumentError("hf_overrides changes a checkpoint's config, and this model is loaded")
    keep_types = options.dtype == "auto"
    dtype: Any = weight_dtype(model, params) if keep_types else options.dtype
    model, options = model.clone(dtype=dtype), replace(options, dtype=dtype)
    if options.backend == "auto":
        invariant = options.batch_invariant or model.backend.batch_invariant
        options = replace(options, backend=model.backend.name, batch_invariant=invariant)
    if options.kv_cache_dtype == "auto":
        options = replace(options, kv_cache_dtype=cast(Any, model.kv_cache_dtype))
    if options.tensor_parallel_size == 1:
        options = replace(options, tensor_parallel_size=model.num_shards)
    if model.expert_parallel:
        options = replace(options, enable_expert_parallel=True)
    if tokenizer is None or options.chat_template:
        if not any((model.origin() / name).is_file() for name in (FILES[0], WORDPIECES)):
            raise ArgumentError("the model has no tokenizer; give init a tokenizer, or LLM one")
        tokenizer = Tokenizer(model.origin(), options.chat_template)
    weight_specs = weight_specs_of(model, params, options.quantization, keep_types)

    def find_params(model: Decoder, weight_specs: Params) -> Load:
        return lambda make_runner: make_runner(adopt_params(model, weight_specs, params))

    resident = sum(jax.tree.leaves(map_weights(_shared_bytes, params, weight_specs)))
    resident *= options.tensor_parallel_size == model.num_shards
    defaults = _defaults(model, {}, options)
    return _start(
        model,
        lambda _: weight_specs,
        find_params,
        tokenizer,
        options,
        defaults,
        resident,
        trees=adapters,
    )


def _defaults(model: Decoder, generation: dict[str, Any], options: EngineOptions) -> dict[str, Any]:
    """The sampling defaults. `generation` has those that come with the model."""
    if options.generation_config not in ("auto", "vllm"):
        generation = read_json(options.generation_file)
    overrides = options.parsed("override_generation_config")
    return sampling_defaults(generation, model.config.vocab_size, overrides)


def _load(
    model: Decoder, parameters: matching.Parameters, weight_specs: Params, make_runner: MakeRunner
) -> Runner:
    preparer, placement = Preparer(model), model.placement(weight_specs) if model.mesh else None
    groups = model.weight_groups()
    if not preparer.copies_matrices:
        return make_runner(
            weights.load_params(parameters, weight_specs, groups, preparer, placement)
        )
    # Tracing holds the GIL, and reading and packing do not, so they go on side by side.
    with weights.loading_params(parameters, weight_specs, groups, preparer) as loaded:
        runner = make_runner(jax.eval_shape(partial(prepare, model), weight_specs))
        runner.set_params(loaded())
    return runner


def _shared_bytes(weight: Any, spec: Any) -> int:
    """On an accelerator, the engine reads the caller's own arrays if they have the right form."""
    own, wanted = jax.tree.leaves(weight), jax.tree.leaves(spec)
    same = [x.dtype for x in own] == [x.dtype for x in wanted]
    arrays = (x for x in own if same and isinstance(x, jax.Array))
    return sum(x.addressable_shards[0].data.nbytes for x in arrays)


def _start(
    model: Decoder,
    find_weight_specs: Callable[[Decoder], Params],
    find_params: Callable[[Decoder, Params], Load],
    tokenizer: Tokenizer,
    options: EngineOptions,
    defaults: dict[str, Any],
    resident_bytes: int,
    cluster: Cluster | None = None,
    source: Source | None = None,
    trees: Trees = None,
) -> Engine:
    """`find_params` downloads and checks the weights, and returns what reads them."""
    size, nnodes = options.tensor_parallel_size, cluster.size if cluster else 1
    check_parallel_size(model, size, nnodes)
    given, model = model, model.clone(mesh=None, num_shards=size)
    model = model.clone(
        expert_parallel=options.enable_expert_parallel, kv_cache_dtype=options.kv_cache_dtype
    )
    tokenizer.chat_template.check()
    store = AdapterStore(model, options, trees)
    draft_source = DraftSource.open(model, tokenizer, options, source)
    with persistent_compile_cache(), reserving(options.gpu_memory_utilization) as reserved:
        needs = options.block_size, options.batch_invariant
        any_dtype = options.dtype == "auto"
        draft_model = draft_source.model if draft_source else None
        model = with_backend(model, options.backend, any_dtype, *needs, draft_model)
        if options.logprobs_mode == "processed_logprobs":
            _check_loops(model)
        if cluster:
            cluster.agree({"their backends": model.backend.name})
        if size > 1:
            mesh = _own_mesh(given, size) or find_mesh(model, size, nnodes)
            model.backend.check_mesh(mesh)
            model = model.with_mesh(mesh)
        device = jax.local_devices(backend=model.backend.platform)[0]
        with jax.default_device(device):
            usable = model.backend.memory.usable_bytes(
                model.mesh.local_devices if model.mesh else [device],
                options.gpu_memory_utilization,
                reserved=reserved,
                resident=resident_bytes,
            )
            weight_specs = find_weight_specs(model)
            shapes = store.shapes(model)
            draft = draft_source.plan(model) if draft_source else None
            least = cluster.least if cluster else int
            plan = plan_memory(model, options, usable, weight_specs, shapes, least, draft)
            load = find_params(model, weight_specs)
            adapters = store.read(model)
            if cluster:
                cluster.agree({"their adapters": ranks.checksum([adapters])})
            log.info("Backend: %s", model.backend.describe())
            place: Callable[[Params], Params] = dict
            if model.mesh:
                place = model.placement(weight_specs).put_adapters
                log.info("Devices: %d. The bytes below are each one's.", size)
            _log_plan(plan, describe_weight_specs(weight_specs))
            adapters = place(adapters)
            if adapters:
                spare = [f"room for {options.max_loras} more"] if options.max_loras else []
                names = ", ".join([*store.by_name, *spare])
                log.info("Adapters: %s; %s in all.", names, f"{num_bytes(shapes) / 1e6:,.0f} MB")
            make_runner: Callable[..., Runner] = (
                PoolingRunner if model.config.pooling else SamplingRunner
            )
            if draft_source and draft:
                own, form = gigabytes(num_bytes(draft.params)), describe_weight_specs(draft.params)
                log.info("Of those weights, the draft has %s in %s.", own, form)
                make_runner = partial(DraftingRunner, draft=draft_source.load(draft))
            runner = load(lambda params: make_runner(model, params, plan, adapters))
            runner.warm_up()
    if cluster:
        cluster.ready()
        runner.broadcast = cluster.broadcast if cluster.rank == 0 else None
    manager, budget = plan.cache_manager(options.enable_prefix_caching), plan.max_num_batched_tokens
    patches = model.backend.policy.patch_budget
    scheduler = Scheduler(manager, plan.max_num_seqs, budget, plan.speculation, patches)
    store.attach(lambda stacks: runner.set_adapters(place(stacks)))
    requests = _request_factory(model, tokenizer, options, defaults, plan, store)
    return Engine(requests, scheduler, runner, options.async_scheduling, weight_specs, store)


def _request_factory(
    model: Decoder,
    tokenizer: Tokenizer,
    options: EngineOptions,
    defaults: dict[str, Any],
    plan: MemoryPlan,
    store: AdapterStore,
) -> RequestFactory:
    c, images = model.config, None
    if longest_span(model) and step_planner(model, plan).max_offset:
        log.warning(
            "Only text is served: this backend cuts steps into passes, and an image's tokens must "
            "be in one. --language-model-only saves the vision tower's memory."
        )
    elif c.vision and options.images is not None:
        access = MediaAccess(options.allowed_media_domains, options.media_folder)
        images = ImageReader(c.vision.processor, access, options.limit_mm_per_prompt.image)
    return RequestFactory(
        tokenizer,
        vocab_size=c.vocab_size,
        max_model_len=plan.max_model_len,
        eos_ids=frozenset(model.eos_ids),
        defaults=defaults,
        marker=c.marker,
        max_encoded=plan.max_num_batched_tokens,
        tool_call_parser=options.tool_call_parser,
        reasoning_parser=options.reasoning_parser,
        adapters=store.by_name,
        template_variables=options.parsed("default_chat_template_kwargs"),
        seeds=random.SystemRandom() if options.seed is None else random.Random(options.seed),
        rope=RopeLengths.of(c.ropes),
        pooling=c.pooling,
        pooled_width=c.pooling.width(c.embedding_size) if c.pooling else 0,
        reads_whole_prompts=c.reads_whole_prompts,
        images=images,
        reads_whole_tiles=bool(longest_span(model)),
    )


def _check_loops(model: Decoder) -> None:
    try:
        model.backend.check_generate()
    except ArgumentError:
        device = model.backend.describe()
        raise ArgumentError(f"--logprobs-mode processed_logprobs cannot run on {device}") from None


def _own_mesh(model: Decoder, size: int) -> Mesh | None:
    """The first devices of a caller's mesh that hold one whole copy of the model."""
    if model.mesh is None or model.num_shards != size:
        return None
    devices = np.moveaxis(model.mesh.devices, model.mesh.axis_names.index(MODEL), -1)
    return Mesh(devices.reshape(-1, size)[0], (MODEL,))


def _log_plan(plan: MemoryPlan, dtype: str) -> None:
    slots = min((plan.num_blocks[pool] for pool in plan.layout.recurrent_pools), default=0)
    states = f" and {slots:,} recurrent states" if slots else ""
    cache = f"{plan.cache_tokens:,} tokens{states}, {gigabytes(plan.cache_bytes)} when full"
    log.info(
        f"Weights: {plan.num_params / 1e6:,.0f}M, {gigabytes(plan.weight_bytes)} in {dtype}. "
        f"Context: {plan.max_model_len:,} tokens. Cache: {cache if plan.cache_bytes else 'none'}."
    )
