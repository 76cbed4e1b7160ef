"""The settings of a model that embeds or classifies texts. `pooler.py` does what they say."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# These have the names that sentence-transformers gives them.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"]
ScoreActivation = Literal["identity", "sigmoid", "softmax"]


class DenseLayer(NamedTuple):
    """A layer that follows the pooling."""

    name: str  # of its module in the checkpoint
    out_features: int
    use_bias: bool = True
    activation: DenseActivation = "identity"


@dataclass(frozen=True, kw_only=True)
class Pooling:
    modes: tuple[Mode, ...] = ("mean",)  # their results are concatenated
    dense: tuple[DenseLayer, ...] = ()
    normalize: bool = False
    labels: tuple[str, ...] = ()  # of a classifier's outputs. An embedding model has none.
    activation: ScoreActivation = "identity"  # which turns a classifier's logits into its scores
    max_length: int | None = None  # in tokens, if it is meant for less than its whole context
    prompts: tuple[tuple[str, str], ...] = ()  # names, each with a text that goes before an input
    default_prompt: str | None = None  # one of those names
    include_prompt: bool = True  # whether a prompt's tokens are pooled with the input's
    # If texts go through the chat template: whether it then opens the assistant's turn.
    add_generation_prompt: bool | None = None
    files: tuple[str, ...] = ()  # of the checkpoint, from which all this was read

    @property
    def kind(self) -> str:
        """What an error calls the model."""
        if not self.labels:
            return "an embedding model"
        if len(self.labels) == 1:
            return "a reranker or a reward model"
        return f"a classifier with {len(self.labels)} labels"

    @property
    def reads_all_tokens(self) -> bool:
        return self.modes != ("lasttoken",)

    def width(self, hidden_size: int) -> int:
        return self.dense[-1].out_features if self.dense else hidden_size * len(self.modes)
