"""The computation behind `generate`: a prefill in chunks, a fork, and the decode loop."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm import sampling
from jaxllm.batch import Batch, ImageInputs, Ints
from jaxllm.cache.layout import cache_dtype
from jaxllm.cache.paged import PagedKVCache
from jaxllm.checkpoint.preparing import weight_dtype
from jaxllm.functional.generation.blocks import KeptCache, OwnBlocks, SharedBlocks, group_tables
from jaxllm.functional.hooks import Hook, Tap
from jaxllm.functional.images import RowImages
from jaxllm.layers.contexts.dense import encoder_lengths
from jaxllm.layers.probes import Probes
from jaxllm.models.decoder import BLOCK_SIZE, Decoder, Params
from jaxllm.ops.xla.penalties import Penalties, drop_unlikely, gap_of, penalize

Array = jax.Array


class Shared(NamedTuple):
    variables: dict[str, Params]
    steers: list[Hook]
    logits_fn: Hook | None
    probes: Probes | None


class History(NamedTuple):
    """For sequences whose state is kept: what earlier calls have computed."""

    num_cached: Ints  # of each prompt's tokens
    rope_offsets: Array  # [prompts, 3]
    cache: KeptCache | None


class Rows(NamedTuple):
    """Axis 0 of every array is the prompt. What is None costs nothing."""

    ids: Array
    lengths: Array
    seeds: Array  # [prompts, samples, 2]
    stop_ids: Array  # [prompts, stops]
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array | None
    penalties: Penalties | None
    valid: Array  # a prompt with an invalid id, length or setting is not computed
    images: RowImages | None = None
    history: History | None = None  # with one, `ids` is as wide as a sequence may become


class Outputs(NamedTuple):
    tokens: Array  # [sequences, max_tokens]
    lengths: Array
    logprobs: Array
    activations: Array  # [sequences, max_tokens, layers, hidden]


class Last(NamedTuple):
    """What the model computed at each sequence's last token."""

    hidden: Array
    activations: Array


class LoopState(NamedTuple):
    step: Array
    running: Array  # [sequences]
    batch: Batch
    cache: PagedKVCache
    last: Last
    counts: Array | None  # [sequences, vocab] of the output's tokens, for penalties
    outputs: Outputs


@dataclass(frozen=True)
class Loop:
    model: Decoder
    max_tokens: int
    layers: tuple[int, ...]
    processed: bool  # whether logprobs are those that the tokens were drawn by
    new_width: int  # of the prompts, without the tokens that their History has computed

    def __call__(self, shared: Shared, rows: Rows) -> tuple[Outputs, History | None]:
        """The results have axes [prompts, samples, ...]."""
        prompts, samples, _ = rows.seeds.shape
        rows = rows._replace(lengths=jnp.where(rows.valid, rows.lengths, 0))
        blocks = self._blocks(shared, rows)
        cache, last = self._prefill(shared, rows, *blocks.start())
        cache, tables = blocks.fork(cache, rows.lengths)
        # New tokens are only shifted by a prompt's images, as its last position is.
        shifts = rows.images and rows.images.rope_offsets[:, -1]
        if rows.history:
            shifts = rows.history.rope_offsets + (0 if shifts is None else shifts)
        each = rows._replace(images=None, history=None), last, shifts
        own, last, shifts = jax.tree.map(lambda x: jnp.repeat(x, samples, axis=0), each)
        own = own._replace(seeds=rows.seeds.reshape(-1, 2))
        batch = Batch.over(tables, BLOCK_SIZE)
        batch = replace(batch, context_lens=own.lengths, planned_lens=own.lengths)
        batch = batch.extend(own.lengths, jnp.zeros_like(own.lengths))
        end = self._decode(shared, own, batch, cache, last, shifts)
        history = rows.history and History(end.batch.context_lens, shifts, blocks.keep(end.cache))
        results = _mark_failures(end.outputs, own.valid), history
        shaped: Any = jax.tree.map(lambda x: x.reshape(prompts, samples, *x.shape[1:]), results)
        return shaped[0], shaped[1]

    def _blocks(self, shared: Shared, rows: Rows) -> SharedBlocks | OwnBlocks:
        model, (prompts, width), samples = self.model, rows.ids.shape, rows.seeds.shape[1]
        dtype = cache_dtype(model.kv_cache_dtype, weight_dtype(model, shared.variables["params"]))
        layout = model.cache_layout(BLOCK_SIZE, dtype, shared=False)
        if rows.history is None:
            return SharedBlocks(model, layout, prompts, samples, width, self.max_tokens)
        return OwnBlocks(model, layout, prompts, samples, width, rows.history.cache)

    def _prefill(
        self, shared: Shared, rows: Rows, cache: PagedKVCache, tables: Array
    ) -> tuple[PagedKVCache, Last]:
        """Computes each prompt once, from where its cache ends."""
        config, (prompts, width) = self.model.config, rows.ids.shape
        cached = self._num_cached(rows)
        empty = replace(
            Batch.over(tables, BLOCK_SIZE), context_lens=cached, planned_lens=rows.lengths
        )
        ids = jnp.take_along_axis(rows.ids, cached[:, None] + jnp.arange(width), 1, mode="clip")
        whole = empty.extend(ids, rows.lengths - cached)

        # Chunks bound the activations' memory, and padding at the end is never reached.
        size = self._chunk_size(prompts * self.new_width)
        has_spans = rows.images is not None and rows.images.spans is not None
        if config.marker is not None or has_spans:  # tokens that see ahead cannot be taken in parts
            size = prompts * self.new_width

        def add_chunk(index: Array, state: tuple[PagedKVCache, Last]) -> tuple[PagedKVCache, Last]:
            cache, last = state
            batch = _chunk(whole, index * size, size)
            images = rows.images and rows.images.inputs(batch.owners, batch.positions)
            if rows.history:
                images = _shifted(images, rows.history.rope_offsets[batch.owners])
            cache, latest = self._forward(shared, replace(batch, images=images), cache)
            return cache, _where(jnp.diff(batch.query_starts) > 0, latest, last)

        shapes = (prompts, config.embedding_size), (prompts, len(self.layers), config.hidden_size)
        start = cache, Last(*(jnp.zeros(shape, jnp.float32) for shape in shapes))
        cache, last = lax.fori_loop(0, -(-whole.num_tokens // size), add_chunk, start)
        return cache, last

    def _num_cached(self, rows: Rows) -> Array:
        """A prompt is computed anew if it has grown to a length that changes its RoPE."""
        if rows.history is None:
            return jnp.zeros_like(rows.lengths)
        cached = jnp.minimum(rows.history.num_cached, rows.lengths)
        for rope in self.model.config.ropes:
            if short := rope.short_length:
                is_stale = (rows.lengths > short) & ((cached <= short) | (not rope.switches))
                cached = jnp.where(is_stale, 0, cached)
        return cached

    def _decode(
        self, shared: Shared, rows: Rows, batch: Batch, cache: PagedKVCache, last: Last, shifts: Any
    ) -> LoopState:
        count, vocab = len(rows.ids), self.model.config.vocab_size
        counts = in_prompt = None
        if rows.penalties is not None:
            first = encoder_lengths(rows.ids, rows.lengths, self.model.config.marker)[:, None]
            places = jnp.arange(rows.ids.shape[1])
            ids = jnp.where((places >= first) & (places < rows.lengths[:, None]), rows.ids, vocab)
            counts = jnp.zeros((count, vocab), jnp.int32)
            in_prompt = counts.at[jnp.arange(count)[:, None], ids].set(1, mode="drop") > 0

        def add_token(state: LoopState) -> LoopState:
            step, running, batch, cache, last, counts, outputs = state
            # Running sequences go first, so that the kernels can skip those that have ended.
            rank = jnp.where(running, jnp.cumsum(running), count + 1 - jnp.cumsum(~running)) - 1
            order = jnp.zeros(count, jnp.int32).at[rank].set(jnp.arange(count, dtype=jnp.int32))
            inputs = rows, last.hidden, outputs.tokens, counts, in_prompt
            live = running.sum(dtype=jnp.int32)
            drawn = self._draw(shared, step, live, *jax.tree.map(lambda x: x[order], inputs))
            new = *(x[rank] for x in drawn), last.activations
            token, logprob, activations = _where(running, new, jax.tree.map(jnp.zeros_like, new))
            outputs = Outputs(
                outputs.tokens.at[:, step].set(token),
                outputs.lengths + running,
                outputs.logprobs.at[:, step].set(logprob),
                outputs.activations.at[:, step].set(activations),
            )
            if counts is not None:
                counts = counts.at[jnp.arange(count), token].add(1)
            running &= (token[:, None] != rows.stop_ids).all(axis=1) & (step + 1 < self.max_tokens)
            running &= ~jnp.isnan(logprob)
            batch, cache = self._switch(shared, rows, outputs.tokens, running, batch, cache)
            batch = batch.extend(token, running.astype(jnp.int32))
            images = None if shifts is None else _shifted(None, shifts[batch.owners])
            cache, last = self._forward(shared, replace(batch, images=images), cache)
            return LoopState(step + 1, running, batch, cache, last, counts, outputs)

        shape = count, self.max_tokens
        outputs = Outputs(
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(count, jnp.int32),
            jnp.zeros(shape, jnp.float32),
            jnp.zeros((*shape, *last.activations.shape[1:]), jnp.float32),
        )
        start = LoopState(jnp.int32(0), rows.lengths > 0, batch, cache, last, counts, outputs)
        return lax.while_loop(lambda state: state.running.any(), add_token, start)

    def _switch(
        self,
        shared: Shared,
        rows: Rows,
        tokens: Array,
        running: Array,
        batch: Batch,
        cache: PagedKVCache,
    ) -> tuple[Batch, PagedKVCache]:
        """Computes again, as long ones, the sequences whose next token makes their RoPE switch."""
        short = next((rope.short_length for rope in self.model.config.ropes if rope.switches), None)
        if short is None or rows.ids.shape[1] + self.max_tokens <= short + 1:
            return batch, cache
        switching = running & (batch.context_lens == short)
        planned = jnp.where(batch.context_lens >= short, short + 1, rows.lengths)
        batch = replace(batch, planned_lens=planned)
        size, places = self._chunk_size(short), jnp.arange(short)

        def add_chunk(index: Array, cache: PagedKVCache) -> PagedKVCache:
            """Samples that share blocks switch together, and write the same to them."""
            past = places - rows.lengths[:, None]
            columns = jnp.where(past < 0, places, rows.ids.shape[1] + past)
            ids = jnp.take_along_axis(jnp.hstack([rows.ids, tokens]), columns, axis=1, mode="clip")
            empty = replace(batch, context_lens=jnp.zeros_like(batch.context_lens))
            whole = empty.extend(ids, switching * short)
            return self._forward(shared, _chunk(whole, index * size, size), cache)[0]

        return batch, lax.fori_loop(0, -(-switching.sum() * short // size), add_chunk, cache)

    def _chunk_size(self, tokens: int) -> int:
        return min(tokens, self.model.backend.policy.prefill_chunk)

    def _forward(
        self, shared: Shared, batch: Batch, cache: PagedKVCache
    ) -> tuple[PagedKVCache, Last]:
        tap = Tap(shared.steers, self.layers, batch.positions)
        batch = replace(batch, validated=True, groups=group_tables(batch, cache))
        outputs: Any = self.model.apply(shared.variables, batch, cache, tap, shared.probes)
        hidden, cache = outputs
        return cache, Last(hidden[batch.last], tap.activations()[batch.last])

    def _draw(
        self,
        shared: Shared,
        step: Array,
        live: Array,
        rows: Rows,
        hidden: Array,
        tokens: Array,
        counts: Array,
        in_prompt: Array,
    ) -> tuple[Array, Array]:
        raw: Any = self.model.apply(shared.variables, hidden, live, method="logits")
        logits = raw
        if shared.logits_fn is not None:
            logits = jax.vmap(shared.logits_fn, (0, 0, None))(logits, tokens, step)
            forced = logits == jnp.inf  # which a softmax cannot take, and leaves no other token
            others = jnp.where(forced.any(axis=1, keepdims=True), logits - jnp.inf, logits)
            logits = jnp.where(forced, 0, others)
        if rows.penalties is not None:
            logits = penalize(logits, rows.penalties, counts, in_prompt)
        if rows.min_p is not None:
            logits = drop_unlikely(logits, gap_of(rows.min_p, rows.temperature))
        filters = rows.temperature, rows.top_k, rows.top_p
        settings = sampling.RowSettings(*filters, rows.seeds, rows.lengths + step)
        token, logprob = sampling.sample(self.model.backend, logits, settings, live)
        if logits is not raw or self.processed:
            drawable = ~jnp.isnan(logits).any(axis=1) & jnp.isfinite(logits).any(axis=1)
            reported = raw
            if self.processed:
                reported = sampling.processed(self.model.backend, logits, filters, token, live)
            own = sampling.log_softmax(self.model.backend, reported, live, token)
            logprob = jnp.where(drawable, own, jnp.nan)
        return jnp.where(jnp.isnan(logprob), 0, token), logprob


def _shifted(images: ImageInputs | None, offsets: Array) -> ImageInputs:
    """Adds what earlier images do to the positions of these tokens."""
    if images is None:
        return ImageInputs(jnp.full(len(offsets), -1), rope_offsets=offsets)
    assert images.rope_offsets is not None
    return images._replace(rope_offsets=offsets + images.rope_offsets)


def _mark_failures(outputs: Outputs, valid: Array) -> Outputs:
    """A sequence that failed ends with the token 0, and its logprobs are NaN from there on."""
    lengths = jnp.where(valid, outputs.lengths, 1)
    failed = ~valid | jnp.isnan(outputs.logprobs).any(axis=1)
    rest = failed[:, None] & (jnp.arange(outputs.tokens.shape[1]) >= lengths[:, None] - 1)
    logprobs = jnp.where(rest, jnp.nan, outputs.logprobs)
    activations = jnp.where(valid[:, None, None, None], outputs.activations, jnp.nan)
    return Outputs(outputs.tokens, lengths, logprobs, activations)


def _chunk(batch: Batch, start: Array, size: int) -> Batch:
    """Tokens `start` to `start + size` of a batch."""
    flat = batch.tokens, batch.positions, batch.slots
    tokens, positions, slots = (
        lax.dynamic_slice_in_dim(jnp.pad(x, (0, -len(x) % size)), start, size) for x in flat
    )
    query_starts = jnp.clip(batch.query_starts - start, 0, size)
    later = (batch.query_starts[1:] - start - size).clip(0, jnp.diff(batch.query_starts))
    context_lens = batch.context_lens - later
    tables = batch.block_tables, BLOCK_SIZE, batch.planned_lens
    return Batch(tokens, positions, slots, query_starts, context_lens, *tables)


def _where(rows: Array, yes: Any, no: Any) -> Any:
    """Chooses along axis 0, in two pytrees."""
    return jax.tree.map(
        lambda a, b: jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), yes, no
    )
