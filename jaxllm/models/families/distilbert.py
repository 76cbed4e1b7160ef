"""DistilBERT: BERT under other names, with no token types."""

from dataclasses import dataclass

import flax.linen as nn

from jaxllm.layers.config import Fields
from jaxllm.layers.pooling import DenseLayer, Pooling
from jaxllm.models.families import bert


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(bert.BertConfig):
    ALIASES = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    }
    UNUSED_TENSORS = (*bert.BertConfig.UNUSED_TENSORS, r"^vocab_(transform|layer_norm|projector)\.")

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        return super().complete(given | {"type_vocab_size": 0})


class Model(bert.Model):
    CONFIG = DistilBertConfig
    PREFIXES = ("distilbert.",)
    RENAMES = {
        **{old: new for old, new in bert.Model.RENAMES.items() if new.startswith("embeddings")},
        "^layers": "transformer.layer",
        "self_attn.o_proj": "attention.out_lin",
        r"self_attn\.(\w)_proj": r"attention.\1_lin",
        "post_attention_layernorm": "sa_layer_norm",
        "mlp.up_proj": "ffn.lin1",
        "mlp.down_proj": "ffn.lin2",
        "post_feedforward_layernorm": "output_layer_norm",
    }

    @nn.nowrap
    def classifier(self, num_labels: int) -> Pooling:
        first = DenseLayer("pre_classifier", self.config.hidden_size, activation="relu")
        return Pooling(modes=("cls",), dense=(first, DenseLayer("classifier", num_labels)))
