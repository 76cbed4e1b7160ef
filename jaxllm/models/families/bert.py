"""BERT: an encoder with learned positions, and an embedding for each of a pair's two texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.batch import Ints
from jaxllm.layers.config import ClassicConfig, Count, Size
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear
from jaxllm.layers.pooling import DenseLayer, Pooling
from jaxllm.models.encoder import Encoder
from jaxllm.models.tensor_mapping import TensorMapping

OLDER_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True, kw_only=True)
class BertConfig(ClassicConfig):
    IS_ENCODER = True
    ALIASES: ClassVar[Mapping[str, str]] = {"layer_norm_eps": "rms_norm_eps"}
    ONLY: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }
    # The heads that it was pretrained with.
    UNUSED_TENSORS: ClassVar[tuple[str, ...]] = (
        r"embeddings\.(position|token_type)_ids$",
        r"^cls\.",
        r"(^|\.)pooler\.dense\.",
    )

    max_position_embeddings: Size = 512
    rms_norm_eps: float = 1e-12
    hidden_act: str = "gelu"
    type_vocab_size: Count = 2


class Model(Encoder):
    CONFIG = BertConfig
    PREFIXES = ("bert.",)
    RENAMES = {
        "embed_tokens": "embeddings.word_embeddings",
        "embed_positions": "embeddings.position_embeddings",
        "embed_types": "embeddings.token_type_embeddings",
        "^norm": "embeddings.LayerNorm",
        "^layers": "encoder.layer",
        "self_attn.q_proj": "attention.self.query",
        "self_attn.k_proj": "attention.self.key",
        "self_attn.v_proj": "attention.self.value",
        "self_attn.o_proj": "attention.output.dense",
        "post_attention_layernorm": "attention.output.LayerNorm",
        "mlp.up_proj": "intermediate.dense",
        "mlp.down_proj": "output.dense",
        "post_feedforward_layernorm": "output.LayerNorm",
    }

    config: BertConfig

    def setup(self) -> None:
        super().setup()
        c = self.config
        self.embed_positions = Linear(c.hidden_size, c.max_position_embeddings)
        self.embed_types = Linear(c.hidden_size, c.type_vocab_size)

    def embed(self, tokens: Ints, positions: Ints, step: Step) -> jax.Array:
        x, count = super().embed(tokens, positions, step), self.config.type_vocab_size
        if count:
            types = jnp.zeros_like(tokens) if step.token_types is None else step.token_types
            x = step.add(x, self.embed_types.rows(jnp.minimum(types, count - 1), step))
        return step.add(x, self.embed_positions.rows(positions, step))

    @nn.nowrap
    def classifier(self, num_labels: int) -> Pooling:
        first = DenseLayer("bert.pooler.dense", self.config.hidden_size, activation="tanh")
        return Pooling(modes=("cls",), dense=(first, DenseLayer("classifier", num_labels)))

    @nn.nowrap
    def stored(self, path: Sequence[str]) -> TensorMapping:
        mapping = super().stored(path)
        spellings = {mapping.name.replace(*pair) for pair in OLDER_NAMES.items()}
        return replace(mapping, fallbacks=tuple(spellings - {mapping.name}))
