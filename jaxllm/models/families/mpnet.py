"""MPNet: RoBERTa with T5's relative biases, and no token types."""

from dataclasses import dataclass

import jax

from jaxllm.layers.config import Fields
from jaxllm.layers.context import Step
from jaxllm.layers.linear import Linear
from jaxllm.layers.relative import buckets
from jaxllm.models.families import roberta

NUM_BUCKETS, FARTHEST = 32, 128


@dataclass(frozen=True, kw_only=True)
class MpnetConfig(roberta.RobertaConfig):
    ONLY = {"relative_attention_num_buckets": (NUM_BUCKETS,)}

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        return super().complete(given | {"type_vocab_size": 0, "pad_token_id": 1})


class Model(roberta.Model):
    CONFIG = MpnetConfig
    PREFIXES = ("mpnet.",)
    RENAMES = {
        r"self_attn\.(\w)_proj": r"attention.attn.\1",
        "post_attention_layernorm": "attention.LayerNorm",
        "^relative_bias": "encoder.relative_attention_bias",
        **{old: new for old, new in roberta.Model.RENAMES.items() if "attention" not in new},
    }

    def setup(self) -> None:
        super().setup()
        self.relative_bias = Linear(self.config.num_attention_heads, NUM_BUCKETS)

    def biases(self, step: Step) -> jax.Array:
        return self.relative_bias.table(step)[buckets(NUM_BUCKETS, FARTHEST, both_ways=True)].T
