"""The programs of a draft model or an MTP head, beside those of the model that it drafts for."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.batch import Ints
from jaxllm.distributed.mesh import abstract, on_mesh
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.mtp import BORROWED, MtpHead
from jaxllm.runner import head
from jaxllm.runner.compiling import Compiled, Program
from jaxllm.runner.inputs import ForwardInputs, pack, padded, unpack
from jaxllm.runner.programs import DeviceState, Key, Programs, Sizes, complete_batch


class Draft(NamedTuple):
    """What drafts tokens on the device. Its layers are the last ones of the cache's layout."""

    model: Decoder
    params: Params  # or their shapes; without those that an MTP head borrows

    @property
    def is_mtp(self) -> bool:
        """If so, it reads the model's hidden states, and the token after each."""
        return isinstance(self.model, MtpHead)

    def all_params(self, of_model: Params) -> Params:
        names = [name for name in BORROWED if self.is_mtp and name in of_model]
        return self.params | {name: of_model[name] for name in names}


class DraftPrograms(Programs):
    def __init__(
        self, model: Decoder, params: Params, sizes: Sizes, adapters: Params, draft: Draft
    ) -> None:
        self._draft, variables = draft, {"params": draft.all_params(params)}
        self._draft_variables = abstract(model.mesh, jax.eval_shape(draft.model.share, variables))
        self.draft_rows = min(sizes.speculation.most_sequences, sizes.max_num_seqs)
        super().__init__(model, params, sizes, adapters)

    def all(self) -> dict[Key, Program]:
        donate = self._model.backend.memory.donate
        forwards = {("draft_forward", b): self.draft_forward(b) for b in self.planner.buckets}
        own = {key: p._replace(donated=donate(p.donated)) for key, p in forwards.items()}
        return super().all() | own | {("draft_head", 0): self.draft_head()}

    def compile(self, programs: Mapping[Key, Program]) -> dict[Key, Compiled]:
        own = {key: program for key, program in programs.items() if key[0].startswith("draft_")}
        compiled = super().compile({key: programs[key] for key in programs if key not in own})
        return compiled | self._compile(own, self._draft.model, self._draft_variables)

    def draft_forward(self, bucket: Hashable) -> Program:
        """(weights, state, packed inputs) -> state.

        The inputs are ForwardInputs, and for each token the row of the hidden state that an MTP
        head reads: one of the model's, or as ~row one of its own.
        """
        weights, tree = jax.tree.flatten(self._draft_variables)
        inputs = self.inputs([], bucket, padded([], 1))
        empty: Any = inputs, padded([], len(inputs.batch.tokens))

        def on_device(variables: Params, state: DeviceState, packed: jax.Array) -> DeviceState:
            return _forward(self._draft, variables, state, *unpack(packed, empty))

        def draft_forward(weights: list[jax.Array], *others: Any) -> Any:
            return on_mesh(self._mesh, on_device)(jax.tree.unflatten(tree, weights), *others)

        arguments = weights, self.state, abstract(self._mesh, pack(empty))
        return Program(draft_forward, arguments, donated=(1,))

    def draft_head(self) -> Program:
        """(weights, its hidden states, some rows and then their count) -> tokens, and logprobs."""
        model = self._draft.model.shard

        def draft_head(variables: Params, hidden: jax.Array, rows: jax.Array) -> jax.Array:
            logits: Any = model.apply(variables, hidden[rows[:-1]], rows[-1], method="logits")
            tokens, logprobs = model.backend.greedy(logits, rows[-1])
            return jnp.stack([tokens, logprobs.view(jnp.int32)])

        variables = head.variables_of(model, self._draft_variables["params"], {})
        rows = np.zeros(self.draft_rows + 1, np.int32)
        return self._program(draft_head, (variables, self.state.draft_hidden, rows))

    def _new_state(self) -> DeviceState:
        state, width = super()._new_state(), self._draft.model.config.embedding_size
        return state._replace(draft_hidden=jnp.zeros((len(state.hidden), width), jnp.float32))


def _forward(
    draft: Draft, variables: Params, state: DeviceState, inputs: ForwardInputs, sources: Ints
) -> DeviceState:
    """The history is the model's own, and stays as it is."""
    model, c, own = draft.model.shard, draft.model.config, state.draft_hidden
    assert own is not None
    batch, entered = complete_batch(state, inputs, ahead=draft.is_mtp)
    # A draft model's vocabulary may have less padding than the model's, and its context be shorter.
    tokens = jnp.minimum(batch.tokens, c.vocab_size - 1)
    batch = replace(batch, tokens=tokens, positions=batch.positions.clip(0, c.context_length - 1))
    if draft.is_mtp:
        rows = jnp.maximum(sources, ~sources)
        batch = replace(
            batch, hidden=jnp.where(sources[:, None] < 0, own[rows], state.hidden[rows])
        )
    layout = state.cache.layout
    view = replace(layout, places=layout.places[-len(model.layers()) :])
    outputs: Any = model.apply(variables, batch, replace(state.cache, layout=view))
    hidden, cache = outputs
    own = lax.dynamic_update_slice(own, hidden, (0 if inputs.offset is None else inputs.offset, 0))
    cache = replace(cache, layout=layout)
    return state._replace(cache=cache, tables=entered.tables, draft_hidden=own)
