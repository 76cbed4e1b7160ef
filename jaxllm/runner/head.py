"""The second half of a step: hidden states in, tokens out, in a plain and a detailed version.

A row is one prediction. The host describes each in a record, and the device keeps what is too long
to send at every step: each sequence's tokens, and its changes to single logits.
"""

import functools
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm import sampling
from jaxllm.models.adapters import HEAD
from jaxllm.models.decoder import Decoder, Params
from jaxllm.ops.backend import Adjustments
from jaxllm.ops.policy import HeadName
from jaxllm.ops.xla.penalties import gap_of
from jaxllm.scheduler.sampler import MAX_BEAMS, MAX_BIASES, MAX_STOPS, LogitsParams, Sampler

MAX_EDITS = MAX_BIASES + 2 * MAX_STOPS
NUM_LIKELIEST = 2 * MAX_BEAMS  # a beam must have enough to go on with, whichever of them stop
DRAW = -1
HEADS: tuple[HeadName, ...] = get_args(HeadName)

RECORD = np.dtype(
    [
        ("index", "i4"),  # of its hidden state in the step
        ("row", "i4"),  # of its sequence in the device's tables
        ("position", "i4"),  # of the token that it predicts
        ("given", "i4"),  # the prompt's token there, or DRAW
        ("live", "i4"),
        *[(name, "f4") for name in ("temperature", "top_p")],
        *[(name, "u4") for name in ("seed_high", "seed_low")],
        ("top_k", "i4"),
        *[(name, "f4") for name in ("min_p", "repetition", "presence", "frequency")],
        *[(name, "i4") for name in ("window", "num_prompt_tokens", "is_beam")],
        ("adjusts", "i4"),
        *[(name, "i4") for name in ("num_biases", "num_banned", "banned_until", "first_penalized")],
    ]
)
FIELDS = RECORD.names or ()


class Edits(NamedTuple):
    """Additions to single logits, [rows, MAX_EDITS]: a sequence's biases, then its bans."""

    tokens: jax.Array
    amounts: jax.Array


def record(row: int, sampler: Sampler) -> tuple[float, ...]:
    """A sequence's record, with the fields that change from step to step left open."""
    d = sampler.logits_params or LogitsParams(0)
    return (
        *(0, row, 0, DRAW, 1),
        *(sampler.temperature, sampler.top_p, *divmod(sampler.seed, 2**32), sampler.top_k),
        *(
            d.min_p,
            d.repetition,
            d.presence,
            d.frequency,
        ),
        *(d.window, d.num_prompt_tokens, d.is_beam),
        d.adjusts or d.min_p > 0,
        *(len(d.biases), len(d.banned), d.banned_until, d.first_penalized),
    )


def least_head(sampler: Sampler) -> HeadName:
    """The simplest head that can serve a sequence."""
    if sampler.logits_params is not None:
        return "detailed" if sampler.logits_params.reports else "adjusting"
    return "plain" if sampler.temperature else "greedy"


def edits(logits_params: LogitsParams) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    pairs = np.zeros((MAX_EDITS, 2))
    listed = [*logits_params.biases, *((token, -np.inf) for token in logits_params.banned)]
    pairs[: len(listed)] = np.reshape(listed, (-1, 2))
    return pairs[:, 0].astype(np.int32), pairs[:, 1].astype(np.float32)


def variables_of(model: Decoder, params: Params, adapters: Params) -> Params:
    """All that a head reads."""
    own = {name: stacks for name, stacks in adapters.items() if name == HEAD}
    return {"params": {model.head_name: params[model.head_name]}, "adapters": own}


def plain(
    model: Decoder,
    variables: Params,
    hidden: jax.Array,
    history: jax.Array,
    edits: Edits,
    records: jax.Array,
    allowed: jax.Array,
    adapters: jax.Array | None,
    name: HeadName = "plain",
    processed: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The new history, and for each row its token and the bits of that token's logprob.

    `allowed` has a bit for each token that a row's grammar permits, as `Backend.sample` takes it.
    Any `records` beyond its rows are ignored.
    `adapters` has each row's, if any adapter targets the head. `name` says what the rows may ask
    for. With `processed`, a logprob is that of the distribution that the token was drawn from.
    """
    rows = _Rows(records[: len(allowed)], hidden)
    logits = rows.logits(model, variables, adapters)

    def adjusted() -> tuple[jax.Array, jax.Array]:
        own = rows.adjust(model, logits, history, edits, allowed)
        tokens, _ = rows.draw(model, own)
        reported = rows.processed(model, own, tokens) if processed else logits
        return tokens, sampling.log_softmax(model.backend, reported, rows.live, tokens)

    if processed:
        tokens, logprobs = adjusted()
    elif name == "greedy":
        tokens, logprobs = model.backend.greedy(logits, rows.live, allowed)
    elif name == "adjusting":
        as_they_are = functools.partial(rows.draw, model, logits, allowed)
        tokens, logprobs = lax.cond(rows["adjusts"].any(), adjusted, as_they_are)
    else:
        tokens, logprobs = rows.draw(model, logits, allowed)
    return rows.remember(history, tokens), rows.report(tokens, logprobs)


def detailed(
    model: Decoder,
    variables: Params,
    hidden: jax.Array,
    history: jax.Array,
    edits: Edits,
    records: jax.Array,
    allowed: jax.Array,
    adapters: jax.Array | None,
    processed: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Like `plain`, and then each token's rank, the likeliest tokens, and their logprobs' bits.

    A beam's penalties apply to its logprobs, as in transformers, and its likeliest include them.
    `processed` changes nothing for a beam, or for a prompt's tokens.
    """
    rows = _Rows(records[: len(allowed)], hidden)
    logits, draws = rows.logits(model, variables, adapters), rows["given"] == DRAW
    is_beam = (draws & (rows["is_beam"] > 0))[:, None]
    logprobs = sampling.log_softmax(model.backend, logits, rows.live)
    adjusted = rows.adjust(model, jnp.where(is_beam, logprobs, logits), history, edits, allowed)
    tokens = jnp.where(draws, rows.draw(model, adjusted)[0], rows["given"])
    if processed:
        own = sampling.log_softmax(
            model.backend, rows.processed(model, adjusted, tokens), rows.live
        )
        logprobs = jnp.where(draws[:, None] & ~is_beam, own, logprobs)
    chosen = sampling.pick(logprobs, tokens)[:, None]
    ranks = 1 + (logprobs > chosen).sum(axis=1, keepdims=True, dtype=jnp.int32)
    count = min(NUM_LIKELIEST, logits.shape[1])
    ranked = jnp.where(is_beam, adjusted, logprobs)
    values, likeliest = sampling.likeliest(model.backend, ranked, count)
    columns = rows.report(tokens, chosen[:, 0]), ranks, likeliest, values.view(jnp.int32)
    return rows.remember(history, tokens), jnp.concatenate(columns, axis=1)


class _Rows:
    """Records on the device, where they arrive as int32 [rows, fields]."""

    def __init__(self, records: jax.Array, hidden: jax.Array) -> None:
        self._records = records
        self._hidden = hidden[self["index"]]
        self.live = self["live"].sum(dtype=jnp.int32)
        seeds = jnp.stack([self["seed_high"], self["seed_low"]], axis=1)
        self._uniform = sampling.uniform(seeds, self["position"])

    def __getitem__(self, name: str) -> jax.Array:
        return self._records[:, FIELDS.index(name)].view(RECORD[name])

    def logits(self, model: Decoder, variables: Params, adapters: jax.Array | None) -> jax.Array:
        logits: Any = model.apply(variables, self._hidden, self.live, adapters, method="logits")
        return jnp.asarray(logits)

    def report(self, tokens: jax.Array, logprobs: jax.Array) -> jax.Array:
        """Each row's token and its logprob's bits, which are NaN if its hidden state has any."""
        is_finite = (jnp.abs(self._hidden) < jnp.inf).all(axis=1)
        return jnp.stack([tokens, jnp.where(is_finite, logprobs, jnp.nan).view(jnp.int32)], axis=1)

    def draw(
        self, model: Decoder, logits: jax.Array, allowed: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        filters = self["temperature"], self["top_k"], self["top_p"]
        return model.backend.sample(logits, *filters, self._uniform, self.live, allowed)

    def processed(self, model: Decoder, logits: jax.Array, tokens: jax.Array) -> jax.Array:
        filters = self["temperature"], self["top_k"], self["top_p"]
        return sampling.processed(model.backend, logits, filters, tokens, self.live)

    def adjust(
        self, model: Decoder, logits: jax.Array, history: jax.Array, edits: Edits, mask: jax.Array
    ) -> jax.Array:
        position = self["position"]
        banned = jnp.where(position < self["banned_until"], self["num_banned"], 0)
        first = jnp.maximum(position - self["window"], self["first_penalized"])
        changes = Adjustments(
            history=history,
            edited=edits.tokens,
            amounts=edits.amounts,
            owners=self["row"],
            num_edits=self["num_biases"] + banned,
            first=first,
            end=position,
            num_prompt_tokens=self["num_prompt_tokens"],
            repetition=self["repetition"],
            presence=self["presence"],
            frequency=self["frequency"],
            most_gap=gap_of(self["min_p"], self["temperature"]),
        )
        return model.backend.adjust(logits, changes, self.live, mask)

    def remember(self, history: jax.Array, tokens: jax.Array) -> jax.Array:
        return history.at[self["row"], self["position"]].set(tokens)
