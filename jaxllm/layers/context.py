"""Step: what the layers of one forward pass share, including how tokens meet earlier ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxllm.batch import ImageInputs, Ints
from jaxllm.distributed.sharding import TensorParallel
from jaxllm.layers.probes import PATTERN, SCORES, Probes
from jaxllm.ops.backend import AttentionParams, Backend, DeltaInputs, ScanInputs

State = Any  # what a layer keeps from one step to the next, such as its cache blocks
Angles = tuple[jax.Array, jax.Array]  # the cosines and sines of a RoPE, [tokens, half]


class Context(Protocol):
    """A pytree that gives tokens their past, so that the layers need not know about paging."""

    @property
    def is_float8(self) -> bool:
        """Whether it rounds keys and values to e4m3, whose range is narrow."""

    def attend(
        self,
        queries: jax.Array,
        keys: Any,
        values: Any,
        state: State,
        attention: AttentionParams,
        angles: Angles | None = None,
    ) -> tuple[jax.Array, State]:
        """With `angles`, it first applies RoPE to the queries and the keys.

        A layer that is `SharedWith` another gives None for its keys and values. Latent attention
        gives None for its values. Neither gives `angles`.
        """

    def store(self, keys: jax.Array, values: jax.Array, state: State) -> State:
        """Only for Halves.across, whose `attend` does not do it."""

    def convolve(
        self, x: jax.Array, taps: jax.Array, bias: jax.Array | None, state: State, *, silu: bool
    ) -> tuple[jax.Array, State]:
        """`Backend.causal_conv`. Here and below, `state` is one array of the layer's state."""

    def delta_rule(self, inputs: DeltaInputs, state: State) -> tuple[jax.Array, State]:
        """`Backend.gated_delta_rule`."""

    def selective_scan(self, inputs: ScanInputs, state: State) -> tuple[jax.Array, State]:
        """`Backend.selective_scan`."""

    def lengths(self) -> jax.Array:
        """[tokens] how long each token's sequence is taken to be, for RoPEs that depend on it."""

    def with_spans(self, spans: Ints) -> "Context":
        """The view in which the tokens of each of `ImageInputs.spans` also see its later ones."""

    def encoding(self, kv_heads: int, head_dim: int) -> tuple["Context", State]:
        """An encoder's view, in which a token sees its whole sequence, and its layers' state."""

    def split(self, tokens: Ints, marker: int, state: State) -> "Halves":
        """An encoder-decoder's view.

        A sequence's tokens are the encoder's up to the first `marker` after position 0.
        """


class Half(NamedTuple):
    rows: jax.Array  # [tokens] which of the step's tokens are its own, and then padding
    live: jax.Array
    context: Context


class Halves(NamedTuple):
    encoder: Half
    decoder: Half
    across: Context  # from the decoder's queries to the encoder's keys and values
    places: jax.Array  # [tokens] each token's row in the decoder, or -1
    scratch_blocks: int  # that the encoder's layers need for this step, as they keep nothing
    state: State
    only_decodes: bool = False  # the host has promised that the encoder has no tokens


class Memory(NamedTuple):
    """What an encoder made of the prompts that start in this step."""

    hidden: jax.Array
    live: jax.Array
    context: Context
    adapters: jax.Array | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    backend: Backend = field(metadata={"static": True})
    live: jax.Array  # [] tokens that are not padding
    context: Context = None  # type: ignore[assignment]  # only a layer needs it
    angles: Angles | None = None  # of the layer's RoPE
    memory: Memory | None = None
    adapters: jax.Array | None = None  # [tokens] like Batch.adapters
    split: TensorParallel = field(default_factory=TensorParallel, metadata={"static": True})
    invalid: jax.Array | None = None  # [tokens] those of sequences that cannot be computed
    relative_biases: jax.Array | None = None  # AttentionParams.biases, if all layers share them
    layer_input: jax.Array | None = None  # [tokens, ...] from `Decoder.layer_inputs`
    token_types: jax.Array | None = None  # [tokens] 1 in the second text of a pair, or else 0
    images: ImageInputs | None = None
    probes: Probes | None = None
    # The widest type of the layer's matrices. It is None if a caller may change what a norm reads.
    weight_dtype: Any = field(default=None, metadata={"static": True})

    def mark_invalid(self, x: jax.Array) -> jax.Array:
        """NaN for invalid tokens. From the embeddings it reaches the cache, and so later steps."""
        return x if self.invalid is None else jnp.where(self.invalid[:, None], jnp.nan, x)

    def add(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self.backend.add(x, y, self.live)

    def add_mixed(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Adds the result of a layer's mixer to the residual stream."""
        return self.probe("hook_resid_mid", self.add(x, self.probe("hook_attn_out", y)))

    def add_fed_forward(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Adds the result of a layer's feed-forward branch to the residual stream."""
        return self.add(x, self.probe("hook_mlp_out", y))

    def probe(self, name: str, x: jax.Array) -> jax.Array:
        """Lets the caller read or replace x [tokens, ...] under this name."""
        return self.probes.by_token(name, x) if self.probes else x

    def is_probed(self, *names: str) -> bool:
        return self.probes is not None and any(map(self.probes.wants, names))

    def attend(self, *inputs: Any) -> tuple[jax.Array, State]:
        """`Context.attend`, which also gets the probes if they want its scores or its pattern."""
        probes: Any = {"probes": self.probes} if self.is_probed(SCORES, PATTERN) else {}
        return self.context.attend(*inputs, **probes)

    def add_lora(self, x: jax.Array, y: jax.Array, stacks: Mapping[str, jax.Array]) -> jax.Array:
        """y, with what each token's adapter adds for the input x. `stacks` are one module's."""
        ids = self.adapter_ids(len(x))
        return self.backend.add_lora(x, y, stacks["down"], stacks["up"], ids, self.live)

    def adapter_ids(self, count: int) -> jax.Array:
        return jnp.zeros(count, jnp.int32) if self.adapters is None else self.adapters

    def for_half(self, half: Half) -> "Step":
        by_token = {name: getattr(self, name) for name in ("angles", "adapters", "layer_input")}
        own = jax.tree.map(lambda x: x[half.rows], by_token)
        return Step(self.backend, half.live, half.context, split=self.split, **own)
