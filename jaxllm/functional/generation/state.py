"""GenerationState: what `generate` keeps, so that a later call can go on with no second prefill."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from jaxllm.arrays import is_traced
from jaxllm.errors import ArgumentError
from jaxllm.functional import checks
from jaxllm.functional.generation.blocks import KeptCache
from jaxllm.functional.generation.loop import History, Rows
from jaxllm.models.decoder import Decoder

Array = jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GenerationState:
    """Every array starts with the axes of the sequences, so `state[rows]` chooses or forks them."""

    sequences: Array
    """[B, room] all tokens so far. The cache has all but each sequence's last."""
    sequence_lengths: Array
    """[B], and -1 for a sequence that has failed."""
    rope_offsets: Array = field(repr=False)  # [B, 3] what images have added to later positions
    cache: KeptCache | None = field(repr=False)

    def __getitem__(self, rows: Any) -> "GenerationState":
        """`rows` is any index of the sequences' axes."""
        shape, index = (
            self.sequence_lengths.shape,
            np.asarray(rows) if isinstance(rows, list) else rows,
        )
        chosen = jnp.arange(math.prod(shape)).reshape(shape)[index]

        def choose(x: Array) -> Array:
            return x.reshape(-1, *x.shape[len(shape) :])[chosen]

        own: GenerationState = jax.tree.map(choose, self)
        return own

    __iter__ = None  # indexing never ends, since JAX clamps an index


jax.export.register_pytree_node_serialization(
    GenerationState,
    serialized_name="jaxllm.GenerationState",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def check_room(
    model: Decoder, keep: Any, state: Any, prompts: checks.Prompts, max_tokens: int
) -> int | None:
    """Returns how many tokens each kept sequence has room for, or None if nothing is kept."""
    if state is None and keep is None:
        return None
    held: Any = 0 if model.config.marker is None else 1
    least = prompts.ids.shape[-1] + held
    if state is not None:
        if not isinstance(state, GenerationState):
            kind = type(state).__name__
            raise ArgumentError(f"state is a {kind}; expected the second result of generate(keep=)")
        held, least = state.sequence_lengths, state.sequences.shape[-1]
        if held.shape != prompts.lengths.shape:
            shape = prompts.lengths.shape
            raise ArgumentError(f"state has sequences of shape {held.shape}, and lengths {shape}")
    room, context = (
        checks.count("keep", least if keep is None else keep),
        model.config.context_length,
    )
    if not least <= room <= context:
        raise ArgumentError(f"keep is {room:,}; it must be from {least:,} to {context:,}")
    if is_traced((held, prompts.lengths)):
        return room
    if (most := (np.asarray(held) + prompts.lengths).max() + max_tokens) > room:
        raise ArgumentError(
            f"a sequence may reach {most:,} tokens, and has room for {room:,}; raise keep"
        )
    return room


def continue_from(state: GenerationState | None, rows: Rows, room: int, max_tokens: int) -> Rows:
    """Puts each row's new tokens after the state's. Axis 0 of both is the sequence."""
    count = len(rows.ids)
    if state is None:
        zeros = jnp.zeros((count, 3), jnp.int32)
        state = GenerationState(zeros[:, :0], zeros[:, 0], zeros, None)
    held = state.sequence_lengths.clip(0)
    places = jnp.arange(room) - held[:, None]
    old = jnp.pad(state.sequences, ((0, 0), (0, room - state.sequences.shape[1])))
    ids = jnp.where(places < 0, old, jnp.take_along_axis(rows.ids, places.clip(0), 1, mode="clip"))
    fits = (state.sequence_lengths >= 0) & (held + rows.lengths + max_tokens <= room)
    return rows._replace(
        ids=ids,
        lengths=jnp.minimum(held + rows.lengths, room),
        valid=rows.valid & fits,
        images=rows.images and rows.images.after(held, room),
        history=History((held - 1).clip(0), state.rope_offsets, state.cache),
    )
