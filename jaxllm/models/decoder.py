"""The one decoder: embeddings, a stack of some family's layers, a norm and the output head."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints
from jaxllm.cache.layout import CacheLayout, cache_dtype
from jaxllm.cache.paged import PagedKVCache, block_spec
from jaxllm.cache.specs import (
    CacheSpec,
    GroupSpec,
    KeysAndValues,
    Latent,
    Recurrent,
    SharedWith,
    StateArray,
)
from jaxllm.distributed.mesh import on_mesh
from jaxllm.distributed.placement import Placement
from jaxllm.distributed.sharding import MODEL, KvHeads, TensorParallel, check_size
from jaxllm.errors import ArgumentError, JaxllmError
from jaxllm.layers.config import Config
from jaxllm.layers.context import Angles, Step
from jaxllm.layers.contexts.paged import Paged
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear, ParamInfo, Role
from jaxllm.layers.moe import ExpertsConfig
from jaxllm.layers.norm import Norm
from jaxllm.layers.past import Past
from jaxllm.layers.pooler import PooledRows, Pooler
from jaxllm.layers.pooling import DenseLayer, Pooling
from jaxllm.layers.probes import Probes
from jaxllm.models import interceptors
from jaxllm.models.applying import apply_last_layer, apply_layer
from jaxllm.models.images import ImageEffects
from jaxllm.models.tensor_mapping import EXPERT, TensorMapping
from jaxllm.models.validation import validate, validate_adapters
from jaxllm.models.vision.tower import Tower, VisionConfig
from jaxllm.ops.backend import AttentionParams, AttentionShape, Backend
from jaxllm.ops.xla import XlaBackend

Params = dict[str, Any]
ParamPath = tuple[str, ...]
Tap = Callable[[int, jax.Array], jax.Array]  # a layer, and the residual stream after it
BLOCK_SIZE = 16
# The PREFIXES of a family that is also the text model of multimodal checkpoints.
TEXT_PREFIXES = (
    "model.",
    *("language_model.model.", "model.language_model.", "language_model.", "model.text_model."),
)


class Decoder(nn.Module):
    """`apply({"params": params}, batch, cache)` gives hidden states and the new cache.

    A family is a subclass. As it stands, this is Llama.
    """

    CONFIG: ClassVar[type[Config]] = Config
    LAYER: ClassVar[type[Layer]] = Layer
    # What a tensor's name may start with, if anything. The first is for saving.
    PREFIXES: ClassVar[Sequence[str]] = ("model.",)
    # Regular expressions, in order, that turn a parameter's name into its tensor's.
    RENAMES: ClassVar[Mapping[str, str]] = {}
    HEAD_BIAS: ClassVar[bool] = False
    # The backend's recurrent operations that its layers call, for the self-check to try.
    RECURRENT_OPS: ClassVar[tuple[str, ...]] = ()

    config: Config
    backend: Backend
    dtype: str = "float32"  # that its weights were loaded in
    kv_cache_dtype: str = "auto"  # as the option
    eos_ids: tuple[int, ...] = ()
    folder: Path | None = None  # holds its config and its tokenizer
    mesh: Mesh | None = None
    num_shards: int = 1  # devices that share each layer. With no `mesh`, this model is one's part.
    expert_parallel: bool = False  # whether each of them has whole experts
    gguf_files: tuple[Path, ...] = ()  # hold its weights, if `folder` does not

    def setup(self) -> None:
        c = self.config
        sizes, axes = (c.embedding_size, c.vocab_size), ("vocab", "embed")
        self.embed_tokens = Linear(*sizes, axes=axes, role="embedding")
        self.norm = Norm(c)
        if c.vision:
            self.vision = c.vision.TOWER(c.vision)
        if c.pooling:
            self.pooler = Pooler(c.pooling)
        elif not c.tie_word_embeddings:
            self.lm_head = Linear(*sizes, self.HEAD_BIAS, axes, role="head")

    def __call__(
        self,
        batch: Batch,
        cache: PagedKVCache,
        tap: Tap | None = None,
        probes: Probes | None = None,
    ) -> tuple[jax.Array, PagedKVCache]:
        """`tap` sees the residual stream [tokens, hidden] after each layer, and may replace it.

        Unless the batch is `validated`, an invalid sequence gets NaN, and padding gets zeros.
        """
        invalid = None
        if not batch.validated:
            batch, invalid = validate(batch, cache, self.config, self._num_adapters())
        contexts = tuple(Paged.of_group(cache, batch, i) for i in range(len(cache.layout.groups)))
        adapters = None if batch.adapters is None else jnp.asarray(batch.adapters)[batch.owners]
        live = batch.num_tokens
        step = Step(self.backend, live, contexts[0], None, None, adapters, self.split, invalid)
        step = replace(step, token_types=batch.token_types, images=batch.images, probes=probes)
        past = Past(cache.layout, contexts, cache.layers)
        hidden, past = self.run(batch.tokens, batch.positions, step, past, tap)
        if not batch.validated:
            hidden = jnp.where(
                jnp.arange(len(hidden))[:, None] < live, step.mark_invalid(hidden), 0
            )
        return hidden, replace(cache, layers=past.arrays)

    @nn.compact
    def run(
        self,
        tokens: Ints,
        positions: Ints,
        step: Step,
        past: Past,
        tap: Tap | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, Past]:
        """The forward pass, in any Context."""
        layers, lengths = self.layers(), step.context.lengths()
        images = ImageEffects(self.config.vision, step.images)
        ropes = [(layer.kind.rope, layer.config.rotary_size) for layer in layers]
        angles: dict[Any, Angles] = {
            (rope, size): rope.cos_sin(images.positions(positions, size), lengths, size)
            for rope, size in dict.fromkeys(ropes)
            if rope
        }
        x = step.mark_invalid(images.residual(self.embed(tokens, positions, step), 0))
        inputs = self.layer_inputs(tokens, positions, x, step)
        last = max(i for i, layer in enumerate(layers) if isinstance(layer.keeps(), GroupSpec))
        for index, layer in enumerate(layers):
            context = images.context(past.context(index), layer.kind)
            own = replace(step, context=context, angles=angles.get(ropes[index]), images=None)
            own = replace(own, layer_input=inputs[index] if inputs else None)
            apply = apply_layer if index < last else apply_last_layer
            x, state = apply(self, f"layers_{index}", layer, x, past.state(index), own, remat)
            x = images.residual(x, index + 1)
            x, past = tap(index, x) if tap else x, past.with_state(index, state)
        return self.finish(x, step), past

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        """The residual stream before the first layer."""
        return self.embed_tokens.rows(tokens, step)

    def layer_inputs(
        self, tokens: Ints, positions: Ints, x: jax.Array, step: Step
    ) -> Sequence[jax.Array] | None:
        """What each layer gets as `Step.layer_input`, if anything. x is what `embed` gave."""
        return None

    def finish(self, x: jax.Array, step: Step) -> jax.Array:
        """The hidden states, from the residual stream after the last layer."""
        return self.norm(x, step)

    def logits(
        self, hidden: jax.Array, live: jax.Array | None = None, adapters: Ints | None = None
    ) -> jax.Array:
        """float32 [rows, vocab] for the hidden states that need them, each with its adapter.

        A row whose adapter is not in the stack gets NaN. The engine, which says how many rows are
        `live`, has checked that itself.
        """
        if live is None and adapters is not None and (count := self._num_adapters()):
            adapters, unknown = validate_adapters(adapters, len(hidden), count)
            hidden = jnp.where(unknown[:, None], jnp.nan, hidden)
        weight, bias = getattr(self, self.head_name).weights()
        live = jnp.int32(len(hidden)) if live is None else live
        if self.config.logit_scale != 1:
            hidden = hidden * self.config.logit_scale
        logits = self.backend.logits(hidden, weight, live, bias)
        stacks: Any = self.get_variable("adapters", "lm_head")  # which a tied head may have too
        if stacks:
            ids = None if adapters is None else jnp.asarray(adapters)
            logits = Step(self.backend, live, adapters=ids).add_lora(hidden, logits, stacks)
        if cap := self.config.logit_cap:
            logits = self.backend.soft_cap(logits, cap, live)
        return self.split.gather(logits, "vocab", self.config.vocab_size)

    def encode_tile(
        self, patches: jax.Array, grid: jax.Array, has_gradient: bool = False, remat: bool = False
    ) -> jax.Array:
        """The input embeddings of one tile of an image, from the vision tower."""
        dense = has_gradient or self.backend.policy.towers_attend_densely
        embeddings: jax.Array = self.vision(patches, grid, self.backend, self.dtype, dense, remat)
        return embeddings

    def touch_tower(self) -> None:
        """Makes `init` find the tower's parameters."""
        if vision := self.config.vision:
            patches = jnp.zeros((vision.merge_size**2, vision.patch_values), jnp.uint8)
            self.encode_tile(patches, jnp.ones(2, jnp.int32))

    def pool(self, hidden: jax.Array, rows: PooledRows, live: jax.Array) -> jax.Array:
        """float32 [seqs, width]: the embeddings or the class logits of `live` sequences."""
        return self.pooler(hidden, rows, Step(self.backend, live))

    def lens(self, residual: jax.Array) -> jax.Array:
        """The logits [..., vocab] of a residual stream [..., hidden], as if no layer followed."""
        x = jnp.reshape(residual, (-1, self.config.hidden_size))
        hidden = self.finish(x, Step(self.backend, jnp.int32(len(x)), split=self.split))
        return self.logits(hidden).reshape(*residual.shape[:-1], -1)

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        if self.mesh is None:
            return super().apply(variables, *args, **kwargs)
        return on_mesh(self.mesh, self.shard.apply)(self.share(variables), *args, **kwargs)

    @nn.nowrap
    def with_config(self, **changes: Any) -> Self:
        return self.clone(config=replace(self.config, **changes))

    @nn.nowrap
    def with_mesh(self, mesh: Mesh | None) -> Self:
        size = mesh.shape.get(MODEL, 1) if mesh else 1
        c = self.config
        check_size(size, c.divided_counts, c.kv_head_counts, "the mesh's model axis")
        return self.clone(mesh=mesh, num_shards=size)

    @property
    def split(self) -> TensorParallel:
        return TensorParallel(self.num_shards, self.expert_parallel)

    @property
    def shard(self) -> Self:
        """The model that each device of the mesh runs."""
        return self.clone(mesh=None) if self.mesh else self

    @nn.nowrap
    def share(self, variables: Mapping[str, Any]) -> Any:
        """The variables as `on_mesh` takes them."""
        return self.placement(variables["params"]).share(variables) if self.mesh else variables

    @nn.nowrap
    def placement(self, weights: Params, plain: bool = False) -> Placement:
        assert self.mesh
        axes = {path: info.axes for path, info in self.param_info().items()}
        return Placement(self.mesh, self.split, axes, self.with_role("embedding"), weights, plain)

    @nn.nowrap
    def layers(self) -> list[Layer]:
        c = self.config
        return [self.LAYER(c.of_layer(kind), kind, parent=None) for kind in c.kinds]

    @nn.nowrap
    def classifier(self, num_labels: int) -> Pooling:
        """The head of the family's ...ForSequenceClassification class in transformers."""
        return Pooling(modes=("lasttoken",), dense=(DenseLayer("score", num_labels, False),))

    @nn.nowrap
    def mapping(self, path: Sequence[str]) -> TensorMapping:
        """Like `stored`, also for the parts that are not the family's own."""
        if path[0] == "pooler" and (pooling := self.config.pooling):
            layer = pooling.dense[int(path[1].removeprefix("dense_"))]
            return TensorMapping(f"{layer.name}.{path[-1]}")
        if path[0] == "vision" and self.tower:
            own = self.tower.stored(path[1:])
            return replace(own, name=f"model.{own.name}", fallbacks=_spellings(own))
        return self.stored(path)

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        """Where a parameter is in a checkpoint."""
        is_cache_scale = path[-1].endswith("_log2_scale")
        mapping, c = TensorMapping(self.tensor_name(path), optional=is_cache_scale), self.config
        if EXPERT not in mapping.name:
            return mapping
        assert isinstance(c, ExpertsConfig)
        stack = mapping.as_stack(path[-2], c.expert_size if c.gated else None)
        return replace(mapping, otherwise=stack)

    @nn.nowrap
    def tensor_name(self, path: Sequence[str]) -> str:
        """Without renaming, layers_0 is layers.0."""
        name = re.sub(r"_(\d+)\.", r".\1.", ".".join(path))
        name = re.sub(r"\.experts_(\w+)", rf".experts.{EXPERT}.\1_proj", name)
        for pattern, replacement in self.RENAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    @nn.nowrap
    def mtp_name(self, name: str) -> str:
        """The checkpoint's name for a tensor of `MtpHead`, if `Config.mtp_layer` gives one."""
        raise NotImplementedError

    @nn.nowrap
    def is_unused(self, tensor: str) -> bool:
        """Whether a checkpoint may have this tensor, although the model does not need it."""
        if self.tower and re.match(self.tower.TENSORS, tensor.removeprefix("model.")):
            return self.tower.config.is_unused(tensor)
        is_head = self.config.pooling is not None and "lm_head" in tensor.split(".")
        return is_head or self.config.is_unused(tensor)

    @nn.nowrap
    def new_cache(
        self, num_blocks: int, block_size: int = BLOCK_SIZE, dtype: DTypeLike | None = None
    ) -> PagedKVCache:
        """An empty cache, by default in the type that the model was loaded for."""
        dtype = dtype or cache_dtype(self.kv_cache_dtype, self.dtype)
        layout = self.cache_layout(block_size, dtype, shared=False)
        sizes = [num_blocks] * layout.num_pools
        create = functools.partial(PagedKVCache.create, self.backend, layout, sizes)
        return jax.jit(on_mesh(self.mesh, create))() if self.mesh else create()

    @nn.nowrap
    def origin(self) -> Path:
        if self.folder is None or not (self.folder / "config.json").is_file():
            raise JaxllmError(f"the folder that the model was loaded from is gone: {self.folder}")
        return self.folder

    @property
    def prefix(self) -> str:
        """What transformers' names for the base model's modules start with."""
        pooling, vision = self.config.pooling, self.config.vision
        if pooling and not pooling.labels:
            return ""
        return str(vision.TEXT_PREFIX) if vision else self.PREFIXES[0]

    @property
    def tower(self) -> Tower | None:
        """The vision tower, without its parameters."""
        vision: VisionConfig | None = self.config.vision
        return vision.TOWER(vision, parent=None) if vision else None

    @property
    def head_name(self) -> str:
        """The only entry of the parameters that `logits` reads."""
        c = self.config
        return "embed_tokens" if c.tie_word_embeddings or c.pooling else "lm_head"

    @nn.nowrap
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps in the cache, on each device."""
        width = self.split.width

        def own(spec: CacheSpec) -> CacheSpec:
            if isinstance(spec, KeysAndValues):
                return replace(spec, kv_heads=width(KvHeads(spec.kv_heads), spec.kv_heads))
            if isinstance(spec, Recurrent):
                shapes = (tuple(map(width, x.axes, x.shape)) or x.shape for x in spec.arrays)
                return Recurrent(tuple(map(StateArray, shapes)))
            return spec

        return [own(layer.keeps()) for layer in self.layers()]

    @nn.nowrap
    def cache_layout(
        self, block_size: int, dtype: DTypeLike, shared: bool = True, draft: "Decoder | None" = None
    ) -> CacheLayout:
        """Groups can have `shared` arrays only if each batch gives each group its own table.

        The layers of a `draft` model come after the model's own.
        """
        specs = self.cache_specs()
        first = len(specs)
        for spec in draft.cache_specs() if draft else ():
            specs.append(SharedWith(first + spec.layer) if isinstance(spec, SharedWith) else spec)
        return CacheLayout.of(specs, block_size, jnp.dtype(dtype), shared=shared)

    @nn.nowrap
    def attention_shapes(self, block_size: int, kv_dtype: DTypeLike) -> set[AttentionShape]:
        """The kinds of attention that a backend must have kernels for."""
        c, layout = self.config, self.cache_layout(block_size, kv_dtype)
        routing = c.routing if isinstance(c, ExpertsConfig) and self.with_role("expert") else None
        others = routing, self.RECURRENT_OPS
        heads = self.split.width("heads", c.num_attention_heads)

        def own(attention: AttentionParams) -> AttentionParams:
            return attention.map_arrays(lambda x: x[:heads])

        return {
            AttentionShape(
                heads, block_spec(layout, spec), jnp.dtype(self.dtype), own(kind.attention), *others
            )
            for spec, kind in zip(self.cache_specs(), (x.kind for x in self.layers()), strict=True)
            if isinstance(spec, KeysAndValues | Latent)
        }

    @nn.nowrap
    def param_shapes(self) -> Params:
        """The parameter tree with a ShapeDtypeStruct at each leaf. Allocates nothing."""
        return self._describe()[0]

    @nn.nowrap
    def param_info(self) -> Mapping[ParamPath, ParamInfo]:
        """What the layers declare about each parameter, by its path in the tree."""
        return self._describe()[1]

    @nn.nowrap
    def with_role(self, *roles: Role) -> list[ParamPath]:
        """The paths of the parameters that have one of these roles."""
        return [path for path, info in self.param_info().items() if info.role in roles]

    @nn.nowrap
    def weight_groups(self) -> list[tuple[ParamPath, ...]]:
        """Every parameter's path, once. Projections that share an input are in one group."""
        groups = (
            tuple((*path[:-2], name, path[-1]) for name in info.group) or (path,)
            for path, info in self.param_info().items()
        )
        return list(dict.fromkeys(groups))

    @nn.nowrap
    def _num_adapters(self) -> int:
        stacks = jax.tree.leaves(self.variables.get("adapters", {}))
        return len(stacks[0]) if stacks else 0

    @nn.nowrap
    def _describe(self) -> tuple[Params, dict[ParamPath, ParamInfo]]:
        family: Any = type(self)  # mypy does not know that a class is hashable
        return _describe(family, self.config)


def _spellings(mapping: TensorMapping) -> tuple[str, ...]:
    """The other names of a tower's tensor, which older checkpoints have outside the base model."""
    return mapping.name, *(start + name for name in mapping.fallbacks for start in ("model.", ""))


def check_model(value: Any) -> None:
    if not isinstance(value, Decoder):
        raise ArgumentError(f"model is a {type(value).__name__}; expected one from jaxllm.load")


def check_generates(model: Decoder, caller: str) -> None:
    check_model(model)
    if pooling := model.config.pooling:
        raise ArgumentError(
            f"{caller} needs a model that generates text, and this is {pooling.kind}; use "
            "jaxllm.embed"
        )


@functools.cache
@interceptors.only()
def _describe(family: type[Decoder], config: Config) -> tuple[Params, dict[ParamPath, ParamInfo]]:
    """Traces `init` to find the parameters' shapes, and what is declared about each."""

    def touch_everything(model: Decoder) -> None:
        batch = Batch.from_chunks([], block_size=BLOCK_SIZE, tokens=1, seqs=1, max_blocks=1)
        hidden, _ = model(batch, model.new_cache(1))
        model.touch_tower()
        if config.pooling:
            model.pool(hidden, PooledRows(*[batch.context_lens] * 3), jnp.int32(0))
        else:
            model.logits(hidden)

    model = family(config, XlaBackend(), parent=None)  # which takes any shape and type
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), method=touch_everything))
    shapes, declared = dict(variables["params"]), flatten_dict(variables["param_info"])

    def describe(path: ParamPath) -> ParamInfo:
        """Every device has the whole of a tower, which is neither quantized nor adapted."""
        info: ParamInfo = declared.get(path, ParamInfo())
        if path[0] != "vision" or info.role == "float32":
            return info
        return ParamInfo(group=info.group, init=info.init)

    return shapes, {path: describe(path) for path in flatten_dict(shapes)}
