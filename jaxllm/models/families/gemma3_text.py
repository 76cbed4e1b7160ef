"""Gemma 3: Gemma 2 with normalised heads, and five local layers, with their own RoPE, in six."""

from dataclasses import dataclass, replace

from jaxllm.layers.config import Fields, LayerSpec, Size
from jaxllm.layers.rope import Positive, Rope, rope_fields
from jaxllm.models.families import gemma2


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(gemma2.Gemma2Config):
    QK_NORM = "heads"
    THETA = 1e6
    ONLY = {"attn_logit_softcapping": ()}
    UNUSED_TENSORS = (
        *gemma2.Gemma2Config.UNUSED_TENSORS,
        r"^(model\.)?(vision_tower|multi_modal_projector)\.",
    )

    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 6
    local_rope: Rope | None = None

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """`rope_parameters` has a section for each type of layer."""
        sections = given.get("rope_parameters")
        local = {"rope_theta": given.get("rope_local_base_freq", 10_000)}
        if isinstance(sections, dict) and {"full_attention", "sliding_attention"} & set(sections):
            given = given | {"rope_parameters": sections.get("full_attention")}
            local["rope_parameters"] = sections.get("sliding_attention")
        return super().complete(given) | {"local_rope": rope_fields(local)["rope"]}

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def kind(self, index: int) -> LayerSpec:
        rope = self.local_rope if self.is_local(index) else self.rope
        return replace(super().kind(index), rope=rope)

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings  # which includes the scaling


class Model(gemma2.Model):
    CONFIG = Gemma3Config
    PREFIXES = ("model.", "language_model.model.", "model.language_model.", "language_model.")
