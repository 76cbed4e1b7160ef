"""A model's sizes and settings, read from the fields of a Hugging Face config.json."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_type_hints

import msgspec

from jaxllm.errors import JaxllmError, brief, first_line
from jaxllm.layers.pooling import Pooling
from jaxllm.layers.rope import Rope, rope_fields
from jaxllm.ops.backend import Activation, AttentionParams

log = logging.getLogger(__name__)

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Fields = dict[str, Any]

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}
# Settings that change a model's output, with the only values that the layers implement.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": tuple(ACTIVATIONS),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "add_cross_attention": (False,),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
# The parts of a multimodal checkpoint that its text model does without.
OTHER_MODALITIES = (
    r"^(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|mm_projector"
    r"|embed_vision|embed_audio|vision_model|connector)\."
)
ANY = (...,)  # in a family's ONLY, allows any value


@dataclass(frozen=True)
class LayerSpec:
    """What sets a layer apart from the model's others. Layers with equal specs are traced once."""

    attention: AttentionParams
    rope: Rope | None
    variant: str = ""  # for the family's own use
    has_experts: bool = False  # in place of its MLP
    shares: int | None = None  # the earlier layer whose keys and values it reads


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's settings, under their names in Llama's config.json.

    A family subclasses it to add fields and change defaults.
    """

    ALIASES: ClassVar[Mapping[str, str]] = {}  # a family's names for those fields
    ONLY: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # extends or overrides IMPLEMENTED
    IGNORED: ClassVar[tuple[str, ...]] = ()  # keys that transformers does not read for the family
    # Regular expressions for the tensors that a checkpoint may store and the model does not need:
    # buffers that are computed again, Transformer Engine's state, and the value head of TRL's PPO.
    UNUSED_TENSORS: ClassVar[tuple[str, ...]] = (
        r"rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)$",
        r"\._extra_state$",
        r"^v_head\.",
    )
    FITS_FLOAT16: ClassVar[bool] = True  # whether its activations stay within that type's range
    ROTARY: ClassVar[Literal["halves", "pairs"] | None] = "halves"  # the features that RoPE pairs
    THETA: ClassVar[float] = 10_000  # RoPE's base, if the config has none
    ROPE_SCALING: ClassVar[Mapping[str, Any]] = {}  # and its scaling, if the config has no section
    NORM: ClassVar[Literal["rms", "rms+1", "layer"]] = "rms"  # "rms+1" stores its gain minus 1
    QK_NORM: ClassVar[Literal["whole", "heads", "rotated heads"] | None] = None
    GATED_ATTENTION: ClassVar[bool] = False  # a sigmoid of the input scales each head's output
    IS_ENCODER: ClassVar[bool] = False  # every token sees all the others, and there is no cache

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    intermediate_size: Size | None = None
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rope: Rope | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    has_cache_scales: bool = False  # which a quantized checkpoint may bring for an FP8 cache
    pooling: Pooling | None = None  # if the model has a pooler in place of an output head
    vision: Any = None  # a VisionConfig, if it has a vision tower

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        """Parses the fields of a config.json.

        A null counts as absent, except for a field that may be None.
        """
        for key in cls.IGNORED:
            if fields.get(key):
                log.warning("config.json's %s is ignored, as it is by transformers", key)
        fields = {key: value for key, value in fields.items() if key not in cls.IGNORED}
        hints = get_type_hints(cls)
        given = {k: v for k, v in fields.items() if v is not None or _may_be_none(hints.get(k))}
        spelling = {name: alias for alias, name in cls.ALIASES.items() if alias in given}
        given |= {name: given[alias] for name, alias in spelling.items()}
        length = {"max_position_embeddings": cls.max_position_embeddings}  # which RoPE reads
        try:
            given = cls.complete(length | given | dict.fromkeys(("rope", "pooling", "vision")))
            for key, values in {**IMPLEMENTED, **cls.ONLY}.items():
                if given.get(key) is not None and given[key] not in values and values != ANY:
                    raise JaxllmError(
                        f"config.json sets {spelling.get(key, key)} to {brief(given[key])}, "
                        "which is not supported"
                    )
            return msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError as error:
            message = first_line(error)
        for alias, name in cls.ALIASES.items():
            message = message.replace(f"{name}`", f"{spelling.get(name, alias)}`")
        raise JaxllmError(f"config.json: {message}")

    @classmethod
    def complete(cls, given: Fields) -> Fields:
        """Adds the fields that are worked out from others."""
        if not (given.get("rope_parameters") or given.get("rope_scaling")):
            given = given | {"rope_scaling": dict(cls.ROPE_SCALING)}
        return given | rope_fields(given, cls.THETA) if cls.ROTARY else given

    def with_tying(self, fields: Fields) -> Fields:
        """Returns config.json's fields, changed if need be to say whether this head is tied."""
        aliases = [key for key, name in self.ALIASES.items() if name == "tie_word_embeddings"]
        if self.read(fields).tie_word_embeddings == self.tie_word_embeddings:
            return fields
        keys = ["tie_word_embeddings", *aliases]
        return fields | dict.fromkeys(keys, self.tie_word_embeddings)

    def is_unused(self, tensor: str) -> bool:
        return any(re.search(pattern, tensor) for pattern in self.UNUSED_TENSORS)

    def __post_init__(self) -> None:
        if not 0 <= self.rms_norm_eps < math.inf:
            raise ValueError(f"`rms_norm_eps` is {self.rms_norm_eps}; expected a small number")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is not a multiple of "
                f"num_key_value_heads ({self.kv_heads})"
            )
        for name in ("layer_types", "no_rope_layers", "mlp_layer_types"):
            listed = getattr(self, name, None)
            if listed is not None and len(listed) < self.num_hidden_layers:
                raise ValueError(f"{name} has {len(listed)} of {self.num_hidden_layers} layers")
        for rope in self.ropes:
            rope.check(self.rotary_size, self.head_size)

    def kind(self, index: int) -> LayerSpec:
        """Returns the layer spec of the layer at `index`."""
        return LayerSpec(AttentionParams(self.head_size**-0.5), self.rope)

    def of_layer(self, kind: LayerSpec) -> Self:
        """Returns the config that such a layer is built from, if layers differ in their sizes."""
        return self

    @property
    def kinds(self) -> list[LayerSpec]:
        """The layer specs of all layers, in order."""
        return [self.kind(index) for index in range(self.num_hidden_layers)]

    @property
    def mtp_layer(self) -> LayerSpec | None:
        """The layer of the model's multi-token prediction (MTP) head, if it has one."""
        return None

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(kind.rope for kind in self.kinds if kind.rope))

    @property
    def context_length(self) -> int:
        stated = self.max_position_embeddings
        return self.rope.context_length(stated) if self.rope else stated

    @property
    def marker(self) -> int | None:
        """In an encoder-decoder, the token with which a sequence passes to the decoder."""
        return None

    @property
    def reads_whole_prompts(self) -> bool:
        """Whether a prompt must be computed in one step, with no chunked prefill."""
        pools_all = self.pooling is not None and self.pooling.reads_all_tokens
        return self.IS_ENCODER or self.marker is not None or pools_all

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def kv_head_counts(self) -> set[int]:
        return {self.of_layer(kind).kv_heads for kind in self.kinds}

    @property
    def divided_counts(self) -> dict[str, int]:
        """What tensor parallelism must share out evenly, by the names that an error gives them."""
        return {"heads": self.num_attention_heads}

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def qkv_sizes(self) -> dict[str, int]:
        heads = {
            "q_proj": self.num_attention_heads,
            "k_proj": self.kv_heads,
            "v_proj": self.kv_heads,
        }
        return {name: count * self.head_size for name, count in heads.items()}

    @property
    def rotary_size(self) -> int:
        """How many of a head's features RoPE rotates."""
        return self.head_size

    @property
    def inner_size(self) -> int:
        return self.intermediate_size or 4 * self.hidden_size

    @property
    def embedding_size(self) -> int:
        """The width of the embeddings, and of what the head reads."""
        return self.hidden_size

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    @property
    def logit_scale(self) -> float:
        return 1

    @property
    def logit_cap(self) -> float | None:
        return None

    @property
    def gated(self) -> bool:
        """Whether the MLP has a gate projection, as in SwiGLU."""
        return True

    @property
    def output_bias(self) -> bool:
        """Whether attention's output projection has a bias."""
        return self.attention_bias


@dataclass(frozen=True, kw_only=True)
class ClassicConfig(Config):
    """The config of the families before Llama: LayerNorm, biases, and an MLP with no gate."""

    ROTARY: ClassVar[Literal["halves", "pairs"] | None] = None
    NORM = "layer"

    rms_norm_eps: float = 1e-5
    hidden_act: str = "gelu_new"
    tie_word_embeddings: bool = True
    attention_bias: bool = True
    mlp_bias: bool = True

    @property
    def gated(self) -> bool:
        return False


def _may_be_none(hint: Any) -> bool:
    return type(None) in get_args(hint)
