"""A mixture of experts, in place of a layer's MLP."""

from dataclasses import dataclass, replace
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.distributed.sharding import Axes
from jaxllm.layers.config import Config, LayerSpec, Size
from jaxllm.layers.context import Step
from jaxllm.layers.linear import NORMAL, Linear, parameter
from jaxllm.layers.mlp import MLP
from jaxllm.layers.rope import Positive
from jaxllm.ops.backend import Choices, Routing, Stack


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(Config):
    """For families with experts. Put it last among a config's bases, so that their defaults win."""

    EXPERT_BIASES: ClassVar[bool] = False  # whether the experts and the router have biases
    GATED_SHARED_EXPERT: ClassVar[bool] = False  # a sigmoid of the input scales its output

    num_experts: Size = 8
    num_experts_per_tok: Size = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        routing, count = self.routing, self.num_experts
        if routing.groups > 1 and (count % routing.groups or count < 2 * routing.groups):
            raise ValueError(f"{count} experts cannot form {routing.groups} equal groups")
        most = count // routing.groups * min(routing.chosen_groups, routing.groups)
        if routing.chosen > most:
            raise ValueError(
                f"num_experts_per_tok is {routing.chosen}, and there are only {most} experts to "
                "choose from"
            )

    def has_experts(self, index: int) -> bool:
        return True

    def kind(self, index: int) -> LayerSpec:
        return replace(super().kind(index), has_experts=self.has_experts(index))

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, rescale=True)

    @property
    def has_choice_bias(self) -> bool:
        """Whether a learned bias counts toward the choice of experts, to balance their load."""
        return self.routing.sigmoid

    @property
    def expert_size(self) -> int:
        return self.inner_size

    @property
    def expert_width(self) -> int | None:
        """The width that the input is projected to for the experts, if it is."""
        return None

    @property
    def shared_size(self) -> int:
        """The inner size of the shared expert, which every token goes through, or 0."""
        return 0


@dataclass(frozen=True, kw_only=True)
class SigmoidExpertsConfig(ExpertsConfig):
    """DeepSeek V3's routing, which other families have taken up."""

    moe_intermediate_size: Size = 2048
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1
    n_group: Size = 1
    topk_group: Size = 1

    @property
    def routing(self) -> Routing:
        return Routing(
            self.num_experts_per_tok,
            rescale=self.norm_topk_prob,
            sigmoid=True,
            scale=self.routed_scaling_factor,
            epsilon=1e-20,
            groups=self.n_group,
            chosen_groups=self.topk_group,
        )

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size


class MixtureOfExperts(nn.Module):
    config: ExpertsConfig

    @nn.compact
    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        c, width, bias = self.config, x.shape[1], None
        if c.has_choice_bias:
            zeros, shape = nn.initializers.zeros, (c.num_experts,)
            bias = parameter(self, "choice_bias", zeros, shape, role="float32")
        logits = router_logits(x, c.num_experts, step, "gate", c.EXPERT_BIASES)
        choices = step.backend.route(logits, bias, c.routing, step.live)
        if c.expert_width:
            narrow = Linear(width, c.expert_width, c.mlp_bias, name="fc1_latent_proj")(x, step)
            y = run_experts(c, narrow, choices, step)
            y = Linear(c.expert_width, width, c.mlp_bias, name="fc2_latent_proj")(y, step)
        else:
            y = run_experts(c, x, choices, step)
        if not c.shared_size:
            return y
        shared = MLP(c, c.shared_size, name="shared_experts")(x, step)
        if c.GATED_SHARED_EXPERT:
            gate = router_logits(x, 1, step, "shared_expert_gate")
            shared *= step.backend.activate("sigmoid", gate, None, step.live)
        return step.add(y, shared)


def router_logits(x: jax.Array, count: int, step: Step, name: str, bias: bool = False) -> jax.Array:
    """Call it, and `run_experts`, in a compact method."""
    weight, own_bias = Linear(x.shape[1], count, bias, role="router", name=name).weights()
    return step.backend.logits(x, weight, step.live, own_bias)


def run_experts(c: ExpertsConfig, x: jax.Array, choices: Choices, step: Step) -> jax.Array:
    count, inner, width, split = c.num_experts, c.expert_size, x.shape[1], step.split
    stacks = [
        Stacked((count, inner, width), ("experts", "mlp", "embed"), c.EXPERT_BIASES, name=name)()
        for name in (["experts_gate", "experts_up"] if c.gated else ["experts_up"])
    ]
    axes = "experts", "embed", "mlp"
    down = Stacked((count, width, inner), axes, c.EXPERT_BIASES, name="experts_down")()
    if split.divides("experts"):
        first = split.first("experts", down.weight.shape[0])
        choices = choices._replace(experts=choices.experts - first)
    elif split.size > 1 and down.biases is not None:  # the devices' sum must have it only once
        is_first = split.first("mlp", 1) == 0
        down = down._replace(biases=jax.tree.map(lambda b: jnp.where(is_first, b, 0), down.biases))
    return split.sum(step.backend.experts(x, choices, [*stacks, down], c.activation, step.live))


class Stacked(nn.Module):
    """The same projection of every expert, as one array [experts, out_features, in_features]."""

    shape: tuple[int, int, int]
    axes: Axes
    use_bias: bool

    @nn.compact
    def __call__(self) -> Stack:
        init, zeros = NORMAL, nn.initializers.zeros
        weight = parameter(self, "weight", init, self.shape, axes=self.axes, role="expert")
        if not self.use_bias:
            return Stack(weight)
        return Stack(weight, parameter(self, "bias", zeros, self.shape[:2], axes=self.axes[:2]))
