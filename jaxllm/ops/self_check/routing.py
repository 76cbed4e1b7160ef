"""What a router should choose, worked out in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.ops.backend import Routing

Floats = NDArray[Any]


def expected_choices(
    logits: Floats, bias: Floats | None, routing: Routing
) -> tuple[Floats, Floats]:
    odds = np.exp(logits.astype(float))
    scores = odds / (1 + odds if routing.sigmoid else odds.sum(axis=1, keepdims=True))
    grouped = (scores if bias is None else scores + bias).reshape(len(logits), routing.groups, -1)
    merits = np.sort(grouped)[..., -2:].sum(axis=2)
    is_kept = merits >= np.sort(merits)[:, [-routing.chosen_groups]]
    ranks = np.where(is_kept[..., None], grouped, -np.inf).reshape(logits.shape)
    experts = np.argsort(-ranks, kind="stable")[:, : routing.chosen]
    shares = np.take_along_axis(scores, experts, axis=1)
    if routing.rescale:
        shares /= shares.sum(axis=1, keepdims=True) + routing.epsilon
    return experts, shares * routing.scale
