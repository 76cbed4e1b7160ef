"""The Context for samples that share a prompt, which then goes through the layers only once."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.layers.context import Angles, State
from jaxllm.layers.contexts.dense import Dense, attended
from jaxllm.ops.backend import AttentionParams, Backend, DeltaInputs, ScanInputs
from jaxllm.ops.gradients import take

Array = jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Forked:
    """The tokens are rows of prompts, and then rows of samples, those of each prompt together."""

    prompts: Dense
    joined: Dense  # a row for each sample, in which it follows its prompt
    sources: Array  # the token at each place of those rows
    places: Array  # the place of each token in them

    is_float8 = False

    @classmethod
    def of(cls, backend: Backend, widths: tuple[int, int], given: Array, new: Array) -> Self:
        """The prompts have the lengths `given` [prompts], and their samples `new` [prompts, n]."""
        (prompt_width, width), (count, samples) = widths, new.shape
        rows, starts = jnp.arange(count * samples)[:, None], given.repeat(samples)[:, None]
        columns = jnp.arange(sum(widths))
        in_prompt = rows // samples * prompt_width + columns
        in_sample = count * prompt_width + rows * width + jnp.minimum(columns - starts, width - 1)
        of_prompts = rows[::samples] * len(columns) + columns[:prompt_width]
        of_samples = rows * len(columns) + starts + columns[:width]
        return cls(
            Dense(backend, prompt_width, given),
            Dense(backend, len(columns), starts[:, 0] + new.ravel(), first_queries=starts[:, 0]),
            jnp.where(columns < starts, in_prompt, in_sample).ravel(),
            jnp.append(of_prompts, of_samples),
        )

    def attend(
        self,
        queries: Array,
        keys: Any,
        values: Any,
        state: State,
        attention: AttentionParams,
        angles: Angles | None = None,
    ) -> tuple[Array, State]:
        q, k, v, state = attended(self.prompts.backend, queries, keys, values, state, angles)
        count = len(self.prompts.row_lengths) * self.prompts.width
        own_keys, own_values = jax.tree.map(lambda x: x[:count], (k, v))
        first, _ = self.prompts.attend(q[:count], own_keys, own_values, None, attention)
        k, v = take((k, v), self.sources)
        rest, _ = self.joined.attend(q[count:], k, v, None, attention)
        return jnp.concatenate([first, rest]), state

    def store(self, keys: Array, values: Array, state: State) -> State:
        return state

    def convolve(
        self, x: Array, taps: Array, bias: Array | None, state: State, *, silu: bool
    ) -> tuple[Array, State]:
        y, state = self.joined.convolve(take(x, self.sources), taps, bias, state, silu=silu)
        return y[self.places], state

    def delta_rule(self, inputs: DeltaInputs, state: State) -> tuple[Array, State]:
        return self.joined.delta_rule(tokens_of(inputs, self.sources), state)[0][self.places], state

    def selective_scan(self, inputs: ScanInputs, state: State) -> tuple[Array, State]:
        y, _ = self.joined.selective_scan(tokens_of(inputs, self.sources), state)
        return y[self.places], state

    def lengths(self) -> Array:
        return self.joined.lengths()[self.places]

    def with_spans(self, spans: Ints) -> Self:
        return replace(self, prompts=self.prompts.with_spans(spans))

    def encoding(self, kv_heads: int, head_dim: int) -> NoReturn:
        raise NotImplementedError("an encoder's tokens depend on those that follow them")

    def split(self, tokens: Ints, marker: int, state: State) -> NoReturn:
        raise NotImplementedError("an encoder-decoder's samples cannot share their prompt")


def tokens_of(inputs: Any, chosen: Array) -> Any:
    """A recurrent operation's inputs for these tokens. Its vectors, for the heads, stay whole."""
    return jax.tree.map(lambda x: take(x, chosen) if x.ndim > 1 else x, inputs)
