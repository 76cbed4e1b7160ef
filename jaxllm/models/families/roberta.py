"""RoBERTa: BERT whose positions start after the padding token's id, and skip that token."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.arrays import reduce_runs
from jaxllm.batch import Ints
from jaxllm.layers.config import Count
from jaxllm.layers.context import Step
from jaxllm.layers.pooling import DenseLayer, Pooling
from jaxllm.models.families import bert


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(bert.BertConfig):
    pad_token_id: Count = 1

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1


class Model(bert.Model):
    CONFIG = RobertaConfig
    PREFIXES = ("roberta.",)

    config: RobertaConfig

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        pad = self.config.pad_token_id
        counted = jnp.asarray(tokens != pad, jnp.int32)
        totals = reduce_runs(jnp.add, counted[:, None], jnp.arange(len(tokens)), positions + 1)
        return super().embed(tokens, pad + counted * totals[:, 0], step)

    @nn.nowrap
    def classifier(self, num_labels: int) -> Pooling:
        first = DenseLayer("classifier.dense", self.config.hidden_size, activation="tanh")
        return Pooling(modes=("cls",), dense=(first, DenseLayer("classifier.out_proj", num_labels)))
