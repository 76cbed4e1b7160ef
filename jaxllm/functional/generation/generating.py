"""`generate`: checks and normalises its arguments, and runs the loop as one pure computation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxllm.arrays import is_traced
from jaxllm.checkpoint.preparing import prepare
from jaxllm.distributed.mesh import as_rows, by_rows, constrain
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks, hooks, probing
from jaxllm.functional.generation.fold import fold_vmap
from jaxllm.functional.generation.loop import Loop, Rows, Shared
from jaxllm.functional.generation.state import GenerationState, check_room, continue_from
from jaxllm.functional.images import check_images, encode_images
from jaxllm.images.arrays import Images
from jaxllm.layers.contexts.dense import encoder_lengths
from jaxllm.models import interceptors
from jaxllm.models.adapters import Adapter, check_adapter, stack_adapters
from jaxllm.models.decoder import Decoder, Params, check_generates
from jaxllm.ops.xla.penalties import Penalties

Setting = ArrayLike | Sequence[float] | None  # one value, or one for each prompt


class Generation(NamedTuple):
    """With `n`, each array has an axis for the samples after the prompts'. Padding is zero."""

    tokens: jax.Array
    """[B, T] the new tokens, with the stop id that ended them."""
    lengths: jax.Array
    """[B] how many there are."""
    logprobs: jax.Array
    """[B, T] by default the model's own, before `logits_fn`, penalties, temperature and filters."""
    sequences: jax.Array
    """[B, L + T] each prompt followed directly by its new tokens, as `score` takes them.

    An encoder-decoder's have one more place, for the decoder's start token between the two.
    With a kept state, they have all its tokens, and are as wide as its room.
    """
    sequence_lengths: jax.Array
    """[B]"""
    activations: jax.Array
    """[B, T, len(layers), hidden] the residual stream at the position that chose each token."""


jax.export.register_namedtuple_serialization(Generation, serialized_name="jaxllm.Generation")


def generate(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    images: Images | None = None,
    adapter: Adapter | None = None,
    max_tokens: int = 16,
    key: jax.Array | None = None,
    temperature: Setting = None,
    top_k: Setting = None,
    top_p: Setting = None,
    min_p: Setting = None,
    repetition_penalty: Setting = None,
    presence_penalty: Setting = None,
    frequency_penalty: Setting = None,
    stop_ids: ArrayLike | Sequence[Any] | None = None,
    n: int | None = None,
    logits_fn: hooks.LogitsFunction | None = None,
    steer: hooks.Steer | None = None,
    layers: Sequence[int] = (),
    patch: probing.Patches | None = None,
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs",
    keep: int | None = None,
    state: GenerationState | None = None,
) -> Any:
    """Continues right-padded prompts `ids` [B, L] of `lengths` [B]. Greedy with no temperature.

    `max_tokens`, `n` and `layers` decide shapes. All else may be traced, and `key` and the settings
    may be one for all or one for each prompt. A row ends at any of `stop_ids`, [S] or [B, S], which
    are the model's end-of-sequence ids unless given. The `n` samples of a prompt share its blocks.
    A LoRA `adapter` applies to all rows. `images` come from `tokenizer.batch_with_images`.

    `logits_fn(logits, tokens, count)` changes one row's logits, given its `count` new tokens.
    `steer(layer, residual, position)` changes one token's residual stream after a layer. The
    residual stream after each of `layers` is returned. `patch` is as in `score`.

    It returns a Generation. With `keep`, the most tokens that a sequence will ever have, it returns
    a pair of that and a GenerationState. Given such a `state`, it appends `ids` to those sequences,
    goes on from their cache, and returns a pair again.

    A row ends with NaN logprobs if a traced value of it is invalid, or no token can be drawn.
    """
    max_tokens, samples = (
        checks.count("max_tokens", max_tokens),
        checks.count("n", 1 if n is None else n),
    )
    check_generates(model, "generate")
    model.backend.check_generate()
    if adapter is not None:
        adapter = check_adapter(model, adapter)
    if logprobs_mode not in ("raw_logprobs", "processed_logprobs"):
        raise ArgumentError(
            f"logprobs_mode is {logprobs_mode!r}; it must be raw_logprobs or processed_logprobs"
        )
    given = checks.prompts(model, ids, lengths, max_tokens, may_be_empty=state is not None)
    (prompts, counts, valid), room = given, check_room(model, keep, state, given, max_tokens)
    check_images(model, images, prompts.shape)
    settings = _Settings(counts.shape)
    setting = settings.read
    heat = setting("temperature", temperature, 0, lambda t: (t >= 0) & (t < np.inf), "at least 0")
    if key is None and (is_traced(heat) or heat.any()):
        raise ArgumentError("sampling with a temperature needs a key, such as jax.random.key(0)")
    share = (lambda p: (p >= 0) & (p <= 1)), "from 0 to 1"
    finite = (lambda p: abs(p) < np.inf), "finite"
    penalties = Penalties(
        setting("repetition_penalty", repetition_penalty, 1, lambda p: p > 0, "above 0"),
        setting("presence_penalty", presence_penalty, 0, *finite),
        setting("frequency_penalty", frequency_penalty, 0, *finite),
    )
    penalized = any(
        p is not None for p in (repetition_penalty, presence_penalty, frequency_penalty)
    )
    rows = Rows(
        prompts,
        counts,
        checks.key(jax.random.key(0) if key is None else key, counts.shape),
        settings.stop_ids(model, stop_ids),
        heat,
        setting("top_k", top_k, 0, lambda k: k >= -1, "positive, or 0 or -1 for off", np.int32),
        setting("top_p", top_p, 1, *share),
        None if min_p is None else setting("min_p", min_p, 0, *share),
        penalties if penalized else None,
        settings.valid & valid,
    )
    # One more token comes before an encoder-decoder's new ones, and from a state.
    width = prompts.shape[-1] + (state is not None or model.config.marker is not None)
    is_processed = logprobs_mode == "processed_logprobs"
    loop = Loop(model.shard, max_tokens, checks.layers(model, layers), is_processed, width)
    functions = (
        hooks.trace_steer(model, steer),
        hooks.trace_logits_fn(model, logits_fn, max_tokens),
        probing.plan(model, None, None, patch),
    )
    run = _compile() if interceptors.active() else _compiled
    return run(model, loop, n and samples, room, params, adapter, rows, images, state, functions)


def _generate(
    model: Decoder,
    loop: Loop,
    n: int | None,
    room: int | None,
    params: Params,
    adapter: Adapter | None,
    rows: Rows,
    images: Images | None,
    state: GenerationState | None,
    functions: tuple[Any, ...],
) -> Any:
    """`rows.seeds` comes as keys, and the arrays of `rows` with any number of leading axes."""
    shape, (rows, state) = rows.lengths.shape, constrain(model.mesh, (rows, state))
    # Tokens have no gradient, so `generate` may stand inside a function that is differentiated.
    params, adapter, functions, rows, state = jax.lax.stop_gradient(
        (params, adapter, functions, rows, state)
    )

    count = rows.lengths.size
    keys = (
        rows.seeds.reshape(count)
        if rows.seeds.shape == shape
        else jax.random.split(rows.seeds, count)
    )
    seeds = jax.vmap(lambda key: jax.random.bits(key, (n or 1, 2), jnp.uint32))(keys)
    flat = rows._replace(seeds=seeds.reshape(*shape, -1, 2))
    flat, state = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(shape) :]), (flat, state))
    if (marker := model.config.marker) is not None and state is None:
        flat = _start_decoder(flat, marker)
    adapters = stack_adapters(model, [adapter]) if adapter else {}
    params = prepare(model, params)
    if images is not None:
        flat = flat._replace(images=encode_images(model, params, images, count // shape[0]))
    if room:
        flat = continue_from(state, flat, room, loop.max_tokens)
    variables = model.share({"params": params, "adapters": adapters})
    run = fold_vmap(interceptors.pinned(functools.partial(by_rows, model.mesh, loop)))
    outputs, history = run(Shared(variables, *functions), flat)

    given, width = flat.lengths[:, None], room or flat.ids.shape[1] + loop.max_tokens
    prompt = jnp.pad(flat.ids, ((0, 0), (0, width - flat.ids.shape[1])))[:, None]
    place = (jnp.arange(width) - given)[:, None]
    new = jnp.take_along_axis(outputs.tokens, place, axis=2, mode="fill", fill_value=0)
    sequences, totals = jnp.where(place < 0, prompt, new), given + outputs.lengths
    results: Any = Generation._make((*outputs[:3], sequences, totals, outputs.activations))
    if history:
        totals = jnp.where(jnp.isnan(outputs.logprobs).any(axis=2), -1, totals)
        results = results, GenerationState(sequences, totals, history.rope_offsets, history.cache)
    leading = *shape, *([n] if n else [])
    return as_rows(model.mesh, jax.tree.map(lambda x: x.reshape((*leading, *x.shape[2:])), results))


def _compile() -> Any:
    """Wraps `_generate` in a `jax.jit` that has traced nothing yet."""
    return jax.jit(functools.partial(_generate), static_argnums=(0, 1, 2, 3))


_compiled = _compile()


def _start_decoder(rows: Rows, marker: int) -> Rows:
    """Ends each prompt with the marker, unless it has one."""
    lengths, ids = rows.lengths, jnp.pad(rows.ids, ((0, 0), (0, 1)))
    lacks = (encoder_lengths(ids, lengths, marker) == lengths) & (lengths > 0)
    return rows._replace(
        ids=ids.at[jnp.arange(len(ids)), lengths].set(marker), lengths=lengths + lacks
    )


class _Settings:
    """Reads settings for prompts of one shape, and keeps track of which prompts' are `valid`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self.valid: Any = np.ones(shape, bool)

    def read(
        self,
        name: str,
        value: Setting,
        neutral: float,
        valid: Callable[[Any], Any],
        expected: str,
        dtype: Any = np.float32,
    ) -> Any:
        shape = self._shape
        values = checks.array(name, neutral if value is None else value, dtype == np.int32)
        if values.shape not in ((), shape):
            raise ArgumentError(f"{name} has shape {values.shape}; expected one value, or {shape}")
        if is_traced(values):
            values = values.astype(dtype)
        good = checks.require(name, values, valid, expected)
        if is_traced(good):
            self.valid, values = good & self.valid, jnp.where(good, values, neutral)
        return _broadcast(values.astype(dtype), shape)

    def stop_ids(self, model: Decoder, value: Any) -> Any:
        shape, vocab = self._shape, model.config.vocab_size
        ids = checks.array("stop_ids", model.eos_ids if value is None else value, integers=True)
        if ids.shape[:-1] not in ((), shape):
            raise ArgumentError(
                f"stop_ids has shape {ids.shape}; expected [S], or {shape} and then S"
            )
        if value is not None:
            expected = f"below {vocab}, or negative to pad"
            good = checks.require("stop_ids", ids, lambda i: i < np.int32(vocab), expected)
            self.valid = (good.all(axis=-1) if good.ndim else good) & self.valid
        return _broadcast(ids.astype(np.int32), (*shape, *(ids.shape[-1:] or [1])))


def _broadcast(values: Any, shape: tuple[int, ...]) -> Any:
    return (jnp if is_traced(values) else np).broadcast_to(values, shape)
