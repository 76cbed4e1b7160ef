"""The Backend protocol: the operations that a model, the cache and the sampler are made of."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

import jax
from jax.typing import DTypeLike

from jaxllm.batch import Batch, Ints, StateSlots
from jaxllm.ops.device import Device

# A matrix [out_features, in_features]: a plain array, a QuantizedWeight, or what a backend's
# `prepare` made of either. Experts' matrices are stacked along a first axis.
Weight = Any
# "relu2" is the square of "relu". "clamped_swiglu" is gpt-oss's, and needs both a gate and an `up`:
# with each clamped to 7, and `up` also to -7, it is gate * sigmoid(1.702 * gate) * (up + 1).
Activation = Literal["silu", "gelu_tanh", "gelu", "relu", "sigmoid", "relu2", "clamped_swiglu"]


@dataclass(frozen=True)
class BlockSpec:
    """The shape of the keys and values in one block of an attention layer."""

    block_size: int
    kv_heads: int
    head_dim: int
    dtype: DTypeLike
    is_latent: bool = False  # it has keys alone; see AttentionParams.latent_dim


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionParams:
    """How a layer scores its keys, where `distance` is the query's position less the key's:

        soft_cap * tanh(scale * q.k / soft_cap) - slopes[head] * distance + biases[head, distance]

    It is a pytree. The static fields select a kernel, and each of the others is None or an array
    whose first axis is the query head, which a mesh divides. A config holds such an array as a
    tuple, so that it can be hashed.
    """

    scale: float = field(metadata={"static": True})
    # How many keys a query sees, its own included.
    window: int | None = field(default=None, metadata={"static": True})
    soft_cap: float | None = field(default=None, metadata={"static": True})
    slopes: Any = None  # [heads] ALiBi's
    # [heads, 2 * farthest + 1] T5's learned relative biases, in float32. The first is for keys that
    # are `farthest` or more places before the query, and the last for those as far after it.
    biases: Any = None
    # [heads] the score of one more key, whose value is zero. A head can rest its weight there.
    sinks: Any = None
    # In latent attention, how many of a key's first features are also its value.
    latent_dim: int | None = field(default=None, metadata={"static": True})

    def map_arrays(self, function: Callable[[Any], Any]) -> Self:
        """Applies `function` to each of the arrays, or to the tuple that stands for one."""
        mapped: Self = jax.tree.map(function, self, is_leaf=lambda x: isinstance(x, tuple))
        return mapped


class KeyRange(NamedTuple):
    """Which keys the queries see, within any window. With no bound, attention is causal."""

    firsts: jax.Array | None = None  # [seqs] no query sees the keys before this position
    ends: jax.Array | None = None  # [seqs] all see those up to here, instead of up to their own


class DeltaInputs(NamedTuple):
    """The inputs of the gated delta rule. Consecutive value heads share a key head.

    With the query and the key scaled to length 1, a token does this to a head's state S:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += sigmoid(b) * outer(key, value - key @ S)
        output = query @ S / sqrt(key_dim)
    """

    queries: jax.Array  # [tokens, key_heads, key_dim]
    keys: jax.Array  # [tokens, key_heads, key_dim]
    values: jax.Array  # [tokens, value_heads, value_dim]
    a: jax.Array  # [tokens, value_heads]
    b: jax.Array  # [tokens, value_heads]
    a_log: jax.Array  # [value_heads]
    dt_bias: jax.Array  # [value_heads]


class ScanInputs(NamedTuple):
    """The inputs of Mamba-2's selective scan. Consecutive heads share a group's query and key.

    Mamba calls the queries C, the keys B and the values x. A token does this to a head's state S:

        step = softplus(dt + dt_bias)
        S = exp(-exp(a_log) * step) * S + step * outer(key, value)
        output = query @ S + skip * value
    """

    queries: jax.Array  # [tokens, groups, state_dim]
    keys: jax.Array  # [tokens, groups, state_dim]
    values: jax.Array  # [tokens, heads, head_dim]
    dt: jax.Array  # [tokens, heads]
    a_log: jax.Array  # [heads]
    dt_bias: jax.Array  # [heads]
    skip: jax.Array  # [heads]


class Adjustments(NamedTuple):
    """What changes logits before a draw. Each is [rows], but for the tables of all sequences."""

    history: jax.Array  # [seqs, positions] tokens
    edited: jax.Array  # [seqs, edits] tokens
    amounts: jax.Array  # [seqs, edits] that are added to their logits
    owners: jax.Array  # each row's place in those tables
    num_edits: jax.Array
    # The penalties see the history from `first` to `end`. The output starts at `num_prompt_tokens`.
    first: jax.Array
    end: jax.Array
    num_prompt_tokens: jax.Array
    repetition: jax.Array  # divides the logits of the tokens seen
    presence: jax.Array  # is taken from those of tokens in the output
    frequency: jax.Array  # is taken from them once for each time
    most_gap: jax.Array  # tokens further than this below the best are ruled out; NaN is off


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose a row's experts, and the share that each one gets."""

    chosen: int  # how many experts a row goes through
    rescale: bool  # whether their scores are divided by their sum, plus `epsilon`
    sigmoid: bool = False  # whether a score is the sigmoid of a logit, and not the softmax of all
    scale: float = 1  # of the shares
    epsilon: float = 0
    # Consecutive experts form groups. Only the groups whose two best rank highest can be chosen.
    groups: int = 1
    chosen_groups: int = 1


class Choices(NamedTuple):
    """The experts of each row, the best first. Each array is [rows, chosen]."""

    experts: jax.Array
    shares: jax.Array  # float32


class Stack(NamedTuple):
    """One projection of every expert."""

    weight: Weight  # [experts, out_features, in_features]
    biases: Weight | None = None  # a table [experts, out_features]


@dataclass(frozen=True)
class AttentionShape:
    """All that decides whether a backend has a kernel for a layer, and which."""

    heads: int
    block: BlockSpec
    weight_dtype: DTypeLike
    params: AttentionParams
    routing: Routing | None = None  # of the model's experts, if it has any
    recurrent_ops: tuple[str, ...] = ()  # the names of those that the model's other layers call


class Backend(Device, Protocol):
    """The operations are pure. A backend is hashable and holds no arrays, so it can be static.

    `live` is a scalar that counts the leading rows that are not padding. A backend may skip the
    others, but leaves finite values in them.
    """

    def unsupported_reason(self, shape: AttentionShape) -> str | None:
        """Why there is no kernel for this shape, device and jax, or None if there is one."""

    def differentiable(self) -> "Backend":
        """Returns a backend on the same device whose operations have gradients."""

    def activation_dtype(self, weight_dtype: DTypeLike) -> DTypeLike:
        """The type that `linear` gives. The residual stream, from `embed` on, is float32."""

    def attention_dtype(self, weight_dtype: DTypeLike, cache_dtype: DTypeLike) -> DTypeLike:
        """The type that attention rounds its scaled queries, and its weights, to."""

    def prepare(self, weight: Weight) -> Weight:
        """Puts a weight in the layout that this backend reads fastest. Pure and idempotent."""

    def prepare_group(self, weights: Sequence[Weight]) -> list[Weight]:
        """Like `prepare`, for one parameter or for the projections that `linear` gets together.

        To fuse them, return a dataclass pytree for each, with its `shape`, `dtype` and `format`,
        and put the fused matrix in the first. Their types and formats may differ.
        """

    def host_packer(self, zeros: Callable[..., Any]) -> Callable[[Weight], Weight] | None:
        """Returns a `prepare` that packs a numpy matrix into memory from `zeros`, if there is one.

        It compiles nothing, releases the GIL, and returns any other weight as it is.
        """

    def can_read(self, weight: Weight) -> bool:
        """Whether the operations take a weight in this layout, which any backend may have made."""

    def embed(self, table: Weight, ids: Ints, live: jax.Array) -> jax.Array:
        """Rows `ids` of the table: [rows, in_features]."""

    def linear(
        self,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None = None,
    ) -> list[jax.Array]:
        """x @ weight.T + bias for each. Projections that share an input are one operation."""

    def gated_linear(
        self,
        x: jax.Array,
        weights: Sequence[Weight],
        live: jax.Array,
        biases: Sequence[jax.Array | None] | None,
        kind: Activation,
    ) -> jax.Array:
        """`activate` of what `linear` gives for a gate and an up projection, in one operation."""

    def output_linear(
        self, x: jax.Array, weight: Weight, live: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        """Like `linear`, for a result that joins the residual stream. It may stay in float32."""

    def logits(
        self, x: jax.Array, weight: Weight, live: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        """Like `linear`, and always in float32."""

    def add_lora(
        self,
        x: jax.Array,
        y: jax.Array,
        down: jax.Array,
        up: jax.Array,
        ids: jax.Array,
        live: jax.Array,
    ) -> jax.Array:
        """y + x @ down[id].T @ up[id] for each row's id, in y's type. An id of -1 leaves y alone.

        `down` [adapters, rank, in_features] and `up` [adapters, rank, out_features] are plain
        arrays of the `activation_dtype`. A NaN in a row, or in an adapter, reaches no other's rows.
        """

    def head_linear(self, x: jax.Array, weight: Weight, live: jax.Array) -> jax.Array:
        """Multiplies each head of x [rows, heads, in_features] by its own matrix of a stack."""

    def route(
        self, logits: jax.Array, bias: jax.Array | None, routing: Routing, live: jax.Array
    ) -> Choices:
        """Chooses the experts with the highest scores, with ties in order.

        `logits` is [rows, experts]. Sigmoid scores may have a `bias` [experts], which counts toward
        the choice and not toward the shares. A row of NaN gets distinct experts, and NaN shares.
        """

    def experts(
        self,
        x: jax.Array,
        choices: Choices,
        stacks: Sequence[Stack],
        kind: Activation,
        live: jax.Array,
    ) -> jax.Array:
        """Runs each row through the MLPs that it chose, and mixes their results by its shares.

        The stacks are the gate, if there is one, and the up and down projections. Experts that no
        row chose cost nothing. A choice outside the stacks, which is another device's, adds zero.
        """

    def norm(
        self, x: jax.Array, gain: jax.Array, bias: jax.Array | None, eps: float, live: jax.Array
    ) -> jax.Array:
        """RMSNorm of x [rows, width], or with a bias LayerNorm.

        With a `gain` shorter than a row, each part of that length is normalised by itself.
        """

    def branch_norm(
        self,
        x: jax.Array,
        terms: Sequence[jax.Array],
        gain: jax.Array,
        bias: jax.Array | None,
        eps: float,
        live: jax.Array,
        weight_dtype: DTypeLike,
    ) -> jax.Array:
        """Like `norm`, for a result that only matmuls with weights of this type will read.

        So it may come in the `activation_dtype`. x is the sum of the `terms`, which a backend can
        add itself, so that the sum is never stored.
        """

    def apply_rope(
        self, queries: jax.Array, keys: jax.Array, cos: jax.Array, sin: jax.Array, live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Applies RoPE to [rows, heads, head_dim], by angles [rows, half].

        Feature i turns with feature i + half, and those from 2 * half on stay as they are.
        """

    def activate(
        self, kind: Activation, x: jax.Array, up: jax.Array | None, live: jax.Array
    ) -> jax.Array:
        """The activation of x, times `up` if there is one."""

    def soft_cap(self, x: jax.Array, cap: float, live: jax.Array) -> jax.Array:
        """cap * tanh(x / cap)."""

    def add(self, x: jax.Array, y: jax.Array, live: jax.Array) -> jax.Array:
        """x + y, both [rows, width]."""

    def block_layout(self, spec: BlockSpec) -> jax.ShapeDtypeStruct:
        """The shape and the type of the array that stores one block."""

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """Makes an array with undefined contents. On a CPU its pages cost memory once written."""

    def reshape_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        keys: jax.Array,
        values: jax.Array | None,
        slots: Ints,
        live: jax.Array,
    ) -> jax.Array:
        """Writes keys and values [rows, kv_heads, head_dim] to their slots of `blocks`.

        They are rounded to `dtype`, the BlockSpec's. An 8-bit type stops at its largest number.
        A latent cache takes no values.
        """

    def rope_and_cache(
        self,
        blocks: jax.Array,
        dtype: DTypeLike,
        projections: tuple[jax.Array, jax.Array, jax.Array],
        angles: tuple[jax.Array, jax.Array],
        slots: Ints,
        live: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """`apply_rope` and then `reshape_and_cache`, for the queries, the keys and the values.

        Returns the queries and the blocks.
        """

    def copy_blocks(self, blocks: jax.Array, sources: Ints, targets: Ints) -> jax.Array:
        """Copies block sources[i] to targets[i]. Pad with (0, 0); no other block may be both."""

    def write_blocks(self, arrays: Any, ids: jax.Array, contents: Any) -> Any:
        """Sets block ids[i] to contents[i], in each of a pytree of the cache's arrays."""

    def plan(self, batch: Batch, windows: Collection[int | None]) -> Batch:
        """Adds to the batch any `plans` that the attention of all layers can share."""

    def paged_attention(
        self,
        queries: jax.Array,
        blocks: jax.Array,
        dtype: DTypeLike,
        batch: Batch,
        params: AttentionParams,
        key_range: KeyRange | None = None,
    ) -> jax.Array:
        """Causal attention of queries [tokens, heads, head_dim] over their sequences' blocks.

        The step's own keys and values are in `blocks` already. Slots past a sequence's context
        may hold anything, NaN included, and so may blocks that lie wholly behind the window of its
        first query. Padding rows come out as zeros. A `key_range` must leave each query a key, and
        the slots outside it may hold anything.
        """

    def causal_conv(
        self,
        x: jax.Array,
        taps: jax.Array,
        bias: jax.Array | None,
        states: jax.Array,
        query_starts: Ints,
        slots: StateSlots,
        *,
        silu: bool,
    ) -> tuple[jax.Array, jax.Array]:
        """A depthwise convolution along each sequence of x [tokens, channels], and the new states.

        `taps` is float32 [count, channels], and the last is for a token's own input. `states` is
        float32 [slots, count - 1, channels], and holds the latest inputs. A slot that is not read
        may hold NaN, and the null slot may be overwritten. Padding rows come out as zeros.
        """

    def gated_delta_rule(
        self, inputs: DeltaInputs, states: jax.Array, query_starts: Ints, slots: StateSlots
    ) -> tuple[jax.Array, jax.Array]:
        """The outputs, which have the shape and the type of the values, and the new states.

        `states` is float32 [slots, value_heads, key_dim, value_dim]. Slots and padding are treated
        as in `causal_conv`.
        """

    def selective_scan(
        self, inputs: ScanInputs, states: jax.Array, query_starts: Ints, slots: StateSlots
    ) -> tuple[jax.Array, jax.Array]:
        """Like `gated_delta_rule`, with `states` of float32 [slots, heads, state_dim, head_dim]."""

    def adjust(
        self, logits: jax.Array, changes: Adjustments, live: jax.Array, allowed: jax.Array
    ) -> jax.Array:
        """Applies the grammar's mask, biases, penalties and min-p to logits [rows, vocab]."""

    def sample(
        self,
        logits: jax.Array,
        temperature: jax.Array,
        top_k: jax.Array,
        top_p: jax.Array,
        uniform: jax.Array,
        live: jax.Array,
        allowed: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Draws a token for each row of logits [rows, vocab], with its logprob before any filter.

        `allowed` is int32 [rows, ceil(vocab / 32)]. Token t can be taken only if bit t % 32 of word
        t // 32 is set; a row with no such token gets any valid id.

        Temperature 0 takes the first of the best tokens. Otherwise top-k (0 is off) and then top-p
        keep the likeliest tokens, ties included, and the token drawn is the one at which their
        cumulative probability, in the order of ids, passes `uniform`. A row with NaN in it gets a
        valid id and a NaN logprob.
        """

    def greedy(
        self, logits: jax.Array, live: jax.Array, allowed: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Does what `sample` does at temperature 0."""

    def top_k(self, x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """The highest values of x [rows, width] and their places, with ties in order."""
