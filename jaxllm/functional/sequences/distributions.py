"""`logits`: whole next-token distributions, at once or a few positions at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxllm.checkpoint.preparing import is_plain, map_weights
from jaxllm.distributed.mesh import constrain
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks, hooks, probing
from jaxllm.functional.images import check_images
from jaxllm.functional.sequences import forward, whole
from jaxllm.functional.sequences.layout import Layout
from jaxllm.images.arrays import Images
from jaxllm.layers.contexts.dense import in_chunks
from jaxllm.models import interceptors
from jaxllm.models.adapters import HEAD, Adapter, check_adapter, stack_adapters
from jaxllm.models.decoder import Decoder, Params, check_generates

Array = jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChunkedLogits:
    """Logits [B, L, vocab] that are never all in memory: the hidden states, and the head."""

    model: Decoder = field(metadata={"static": True}, repr=False)
    head: Params = field(repr=False)
    hidden: Array = field(repr=False)  # [B, L, hidden]; NaN in an invalid row
    is_real: Array = field(repr=False)  # [B, L]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.is_real.shape, self.model.config.vocab_size

    def map(
        self, function: Callable[..., ArrayLike], *others: "ChunkedLogits | ArrayLike"
    ) -> Array:
        """Calls `function(logits, *others)` at each position, and returns [B, L, ...].

        Each of `others` is ChunkedLogits, such as a teacher's, or an array [B, L, ...]. The
        function gets one position of each. Padding gets zeros. The result has a gradient, and the
        backward pass computes each chunk of logits again.
        """
        shape, given = self.is_real.shape, [self, *others]
        arrays = [x.hidden if isinstance(x, ChunkedLogits) else jnp.asarray(x) for x in given]
        for index, (own, x) in enumerate(zip(others, arrays[1:], strict=True)):
            if x.shape[: len(shape)] != shape:
                found = own.shape if isinstance(own, ChunkedLogits) else x.shape
                raise ArgumentError(
                    f"others[{index}] has shape {found}; it must start with {shape}"
                )

        def one(*values: Array) -> Array:
            result = function(*values)
            if not isinstance(result, jax.Array | int | float):
                kind = type(result).__name__
                raise ArgumentError(f"function returned a {kind}; expected one array or number")
            return jnp.asarray(result, jnp.float32)

        def chunk(heads: list[Any], *parts: Array) -> Array:
            pairs = zip(given, heads, parts, strict=True)
            return jax.vmap(one)(*(x if h is None else _apply(own, h, x) for own, h, x in pairs))

        heads = [x.head if isinstance(x, ChunkedLogits) else None for x in given]
        flat = [x.reshape(-1, *x.shape[len(shape) :]) for x in constrain(self.model.mesh, arrays)]
        flat[0], is_invalid = _finite(flat[0])
        results = in_chunks(self.model.backend, chunk, whole.LOGIT_ROWS, heads, *flat)
        return self._masked(results, is_invalid)

    def whole(self) -> Array:
        """All of them, as one array."""
        hidden = constrain(self.model.mesh, self.hidden)
        flat, is_invalid = _finite(hidden.reshape(-1, hidden.shape[-1]))
        return self._masked(_apply(self, self.head, flat), is_invalid)

    def _masked(self, results: Array, is_invalid: Array) -> Array:
        masked = whole.mask(results, constrain(self.model.mesh, self.is_real).ravel(), is_invalid)
        return masked.reshape(*self.is_real.shape, *results.shape[1:])


def logits(
    model: Decoder,
    params: Params,
    ids: ArrayLike,
    lengths: ArrayLike,
    *,
    chunked: bool = False,
    segment_ids: ArrayLike | None = None,
    images: Images | None = None,
    adapter: Adapter | None = None,
    remat: bool = False,
    steer: hooks.Steer | None = None,
    layers: Sequence[int] | None = None,
    probes: probing.Names | None = None,
    patch: probing.Patches | None = None,
) -> Any:
    """The logits for the token after each position: float32 [B, L, vocab], and zero on padding.

    With `chunked`, it returns ChunkedLogits in their place, whose `map` computes such things as a
    KL divergence or an entropy in little memory. The other arguments are as in `score`.
    """
    check_generates(model, "logits")
    if adapter is not None:
        adapter = check_adapter(model, adapter)
    checks.apart(segment_ids=segment_ids is not None, images=images is not None)
    tokens = checks.prompts(model, ids, lengths, is_packed=segment_ids is not None)
    check_images(model, images, tokens.ids.shape)
    segments = forward.check_segments(model, segment_ids, tokens, on_policy=False)
    inputs = forward.Inputs(
        forward.Rows(tokens, segment_ids=segments),
        adapter,
        images,
        hooks.trace_steer(model, steer),
        probing.plan(model, tokens.ids.shape, probes, patch),
    )
    how = forward.Pass("logits", _hidden, forward.layers_of(model, layers), bool(remat))
    results = how.run(model, params, inputs, probes)
    hidden, *more = results if isinstance(results, tuple) else [results]

    own = model.clone(backend=model.backend.differentiable())
    stacks = stack_adapters(model, [{HEAD: adapter[HEAD]}]) if adapter and HEAD in adapter else {}
    head = whole.head_of(model, {"params": params, "adapters": stacks})
    is_real = jnp.arange(hidden.shape[-2]) < tokens.lengths[..., None]
    result: Any = ChunkedLogits(own, _for_gradient(own, head), hidden, is_real)
    if not chunked:
        result = result.whole() if interceptors.active() else _whole(result)
    return (result, *more) if more else result


_whole = jax.jit(ChunkedLogits.whole)


def _hidden(model: Decoder, variables: Any, own: Layout, hidden: Array, rows: Any) -> Array:
    return whole.mask(own.own(hidden), own.is_real, own.is_invalid)


def _for_gradient(model: Decoder, head: Params) -> Params:
    """Converts the head's weights to float32 where `with_stable_gradient` would."""

    def convert(weight: Any) -> Any:
        is_kept = (
            weight.dtype != "float16" and model.backend.gradient_dtype(weight.dtype) == weight.dtype
        )
        return weight if is_kept or not is_plain(weight) else jnp.asarray(weight, jnp.float32)

    return head | {"params": map_weights(convert, head["params"])}


def _finite(hidden: Array) -> tuple[Array, Array]:
    """Zeros in place of invalid rows, whose NaN would reach the head's gradient, and their mask."""
    is_invalid = jnp.isnan(hidden).any(axis=1)
    return jnp.where(is_invalid[:, None], 0, hidden), is_invalid


def _apply(logits: Any, head: Params, hidden: Array) -> Array:
    result: Array = logits.model.apply(head, hidden, method="logits")
    return result
