"""The computation behind `generate`: a prefill in chunks, a fork, and the decode loop."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm import sampling
from jaxllm.batch import Batch, ImageInputs, StateSlots
from jaxllm.cache.paged import PagedKVCache
from jaxllm.cache.specs import Recurrent
from jaxllm.checkpoint.preparing import weight_dtype
from jaxllm.functional.hooks import Hook, Tap
from jaxllm.functional.images import RowImages
from jaxllm.layers.dense import encoder_lengths
from jaxllm.models.decoder import BLOCK_SIZE, Decoder, Params
from jaxllm.ops.xla.penalties import Penalties, drop_unlikely, gap_of, penalize

Array = jax.Array


class Shared(NamedTuple):
    variables: dict[str, Params]
    steers: list[Hook]
    logits_fn: Hook | None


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

    def __call__(self, shared: Shared, rows: Rows) -> Outputs:
        """The results have axes [prompts, samples, ...]."""
        prompts, samples, _ = rows.seeds.shape
        rows = rows._replace(lengths=jnp.where(rows.valid, rows.lengths, 0))
        batch, cache, last = self._prefill(shared, rows)
        # New tokens are only shifted by a prompt's images, as its last position is.
        shifts = rows.images and rows.images.rope_offsets[:, -1].repeat(samples, axis=0)
        each = jax.tree.map(lambda x: jnp.repeat(x, samples, 0), (rows._replace(images=None), last))
        rows, last = each[0]._replace(seeds=rows.seeds.reshape(-1, 2)), each[1]
        outputs = _mark_failures(self._decode(shared, rows, batch, cache, last, shifts), rows.valid)
        return Outputs(*(x.reshape(prompts, samples, *x.shape[1:]) for x in outputs))

    def _prefill(self, shared: Shared, rows: Rows) -> tuple[Batch, PagedKVCache, Last]:
        """Computes each prompt once, and gives the batch that its samples go on from."""
        (prompts, width), samples = rows.ids.shape, rows.seeds.shape[1]
        given, own = -(-width // BLOCK_SIZE), -(-(self.max_tokens - 1) // BLOCK_SIZE) + 1
        blocks = 1 + jnp.arange(prompts * (given + samples * own), dtype=jnp.int32)
        prompt_tables = blocks[: prompts * given].reshape(prompts, given)
        own_blocks = blocks[prompts * given :].reshape(prompts * samples, own)
        dtype = weight_dtype(self.model, shared.variables["params"])
        layout = self.model.cache_layout(BLOCK_SIZE, dtype, shared=False)
        pools, recurrent = range(layout.num_pools), layout.recurrent_pools
        sizes = [1 + (prompts if pool in recurrent else len(blocks)) for pool in pools]
        cache = PagedKVCache.create(self.model.backend, layout, sizes)
        config = self.model.config
        empty = replace(Batch.over(prompt_tables, BLOCK_SIZE), planned_lens=rows.lengths)
        whole = empty.extend(rows.ids, rows.lengths)

        # Chunks bound the activations' memory, and padding at the end is never reached.
        size = self._chunk_size(prompts * width)
        has_spans = rows.images is not None and rows.images.spans is not None
        if config.marker is not None or has_spans:  # tokens that see ahead cannot be taken in parts
            size = prompts * width

        def add_chunk(index: Array, state: tuple[PagedKVCache, Last]) -> tuple[PagedKVCache, Last]:
            cache, last = state
            batch = _chunk(whole, index * size, size)
            images = rows.images and rows.images.inputs(batch.owners, batch.positions)
            cache, latest = self._forward(shared, replace(batch, images=images), cache)
            return cache, _where(jnp.diff(batch.query_starts) > 0, latest, last)

        shapes = (prompts, config.embedding_size), (prompts, len(self.layers), config.hidden_size)
        start = cache, Last(*(jnp.zeros(shape, jnp.float32) for shape in shapes))
        cache, last = lax.fori_loop(0, -(-whole.num_tokens // size), add_chunk, start)

        # Samples share their prompt's full blocks, and each gets a copy of its last, partial one.
        lengths, tables = (jnp.repeat(x, samples, axis=0) for x in (rows.lengths, prompt_tables))
        full, columns = lengths[:, None] // BLOCK_SIZE, jnp.arange(given + own)
        partial = jnp.take_along_axis(tables, full, axis=1, mode="clip")[:, 0]
        cache = _fork(cache, partial, own_blocks[:, 0], samples)
        columns = jnp.where(columns < full, columns, given + columns - full)
        tables = jnp.take_along_axis(jnp.hstack([tables, own_blocks]), columns, axis=1, mode="clip")
        batch = replace(Batch.over(tables, BLOCK_SIZE), context_lens=lengths, planned_lens=lengths)
        return batch.extend(lengths, jnp.zeros_like(lengths)), cache, last

    def _decode(
        self, shared: Shared, rows: Rows, batch: Batch, cache: PagedKVCache, last: Last, shifts: Any
    ) -> Outputs:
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
            images = None
            if shifts is not None:
                images = ImageInputs(jnp.full(count, -1), rope_offsets=shifts[batch.owners])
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
        return lax.while_loop(lambda state: state.running.any(), add_token, start).outputs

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
        batch = replace(batch, validated=True, groups=_group_tables(batch, cache))
        outputs: Any = self.model.apply(shared.variables, batch, cache, tap)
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
        if logits is not raw:
            drawable = ~jnp.isnan(logits).any(axis=1) & jnp.isfinite(logits).any(axis=1)
            own = sampling.pick(sampling.log_softmax(self.model.backend, raw, live), token)
            logprob = jnp.where(drawable, own, jnp.nan)
        return jnp.where(jnp.isnan(logprob), 0, token), logprob


def _group_tables(batch: Batch, cache: PagedKVCache) -> tuple[StateSlots | None, ...]:
    """Sequence i keeps its recurrent states in slot i + 1. All other groups share one table."""
    slots = 1 + jnp.arange(len(batch.context_lens), dtype=jnp.int32)
    return tuple(
        batch.state_in_slots(slots) if isinstance(group.spec, Recurrent) else None
        for group in cache.layout.groups
    )


def _fork(cache: PagedKVCache, sources: Array, targets: Array, samples: int) -> PagedKVCache:
    """Copies these blocks, and gives each of a prompt's samples a slot with the prompt's state."""
    slots = jnp.append(0, 1 + jnp.arange(len(targets)) // samples)
    for pool in range(cache.layout.num_pools):
        if pool not in cache.layout.recurrent_pools:
            cache = cache.with_pool(cache.pool(pool).copy_blocks(sources, targets))
        elif samples > 1:
            cache = cache.with_pool(jax.tree.map(lambda x: x[slots], cache.pool(pool)))
    return cache


def _mark_failures(outputs: Outputs, valid: Array) -> Outputs:
    """A sequence that failed ends with the token 0, and its logprobs are NaN from there on."""
    lengths = jnp.where(valid, outputs.lengths, 1)
    failed = ~valid | jnp.isnan(outputs.logprobs).any(axis=1)
    rest = failed[:, None] & (jnp.arange(outputs.tokens.shape[1]) >= lengths[:, None] - 1)
    logprobs = jnp.where(rest, jnp.nan, outputs.logprobs)
    activations = jnp.where(valid[:, None, None, None], outputs.activations, jnp.nan)
    return Outputs(outputs.tokens, lengths, logprobs, activations)


def _chunk(batch: Batch, start: Array, size: int) -> Batch:
    """Tokens `start` to `start + size` of a batch whose sequences all start at position 0."""
    flat = batch.tokens, batch.positions, batch.slots
    tokens, positions, slots = (
        lax.dynamic_slice_in_dim(jnp.pad(x, (0, -len(x) % size)), start, size) for x in flat
    )
    query_starts = jnp.clip(batch.query_starts - start, 0, size)
    context_lens = jnp.clip(start + size - batch.query_starts[:-1], 0, batch.context_lens)
    tables = batch.block_tables, BLOCK_SIZE, batch.planned_lens
    return Batch(tokens, positions, slots, query_starts, context_lens, *tables)


def _where(rows: Array, yes: Any, no: Any) -> Any:
    """Chooses along axis 0, in two pytrees."""
    return jax.tree.map(
        lambda a, b: jnp.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), yes, no
    )
