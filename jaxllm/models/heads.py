"""Chooses a model's head from the class of transformers that its config.json names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxllm.errors import JaxllmError, brief
from jaxllm.layers.pooling import Pooling, ScoreActivation
from jaxllm.models.decoder import Decoder

CLASSIFIER = "ForSequenceClassification"
# The classes whose heads are not implemented. An encoder does without those of its pretraining.
OTHER_HEAD = re.compile(
    r"For(?!CausalLM|ConditionalGeneration|MaskedLM|PreTraining)[A-Z]|Reward|EncoderModel"
)
MAX_LABELS = 1 << 20
BY_PROBLEM: dict[str, ScoreActivation] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}


def find_pooling(model: Decoder, fields: Mapping[str, Any]) -> Pooling | None:
    """Returns None for a model that generates text."""
    names = fields.get("architectures") or []
    names = list(map(str, names if isinstance(names, list) else [names]))
    if not (names and all(map(OTHER_HEAD.search, names))):
        # sentence-transformers also takes the mean, if a checkpoint has none of its files.
        return Pooling() if model.config.IS_ENCODER else None
    if not names[0].endswith(CLASSIFIER) or model.config.marker is not None:
        raise JaxllmError(
            f"config.json's architecture {brief(names[0])} has a head that is not supported; "
            f"supported: language models, embedding models, and ...{CLASSIFIER} on a decoder or "
            "an encoder"
        )
    labels = _labels(fields)
    usual: ScoreActivation = "softmax" if len(labels) > 1 else "sigmoid"
    activation = BY_PROBLEM.get(str(fields.get("problem_type")), usual)
    section = fields.get("sentence_transformers")
    stated = section.get("activation_fn") if isinstance(section, dict) else None
    stated = stated or fields.get("sbert_ce_default_activation_function")
    pooling = replace(model.classifier(len(labels)), labels=labels, activation=activation)
    return with_score_activation(pooling, stated)


def with_score_activation(pooling: Pooling, torch_class: Any) -> Pooling:
    """Applies a cross-encoder's own choice. With several labels, scores stay probabilities."""
    if not torch_class or len(pooling.labels) > 1:
        return pooling
    name: Any = str(torch_class).rpartition(".")[2].lower()
    if name not in ("identity", "sigmoid"):
        raise JaxllmError(
            f"the cross-encoder's activation is {brief(torch_class)}; supported: Identity, Sigmoid"
        )
    return replace(pooling, activation=name)


def _labels(fields: Mapping[str, Any]) -> tuple[str, ...]:
    named = fields.get("id2label")
    named = named if isinstance(named, dict) else {}
    count = len(named) or fields.get("num_labels", 2)
    if not isinstance(count, int) or not 0 < count <= MAX_LABELS:
        raise JaxllmError(f"config.json's num_labels is {brief(count)}; expected a count")
    return tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))
