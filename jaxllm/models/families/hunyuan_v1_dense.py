"""Hunyuan Dense: each head's queries and keys are normalised after RoPE."""

from dataclasses import dataclass

from jaxllm.layers.config import Config
from jaxllm.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class HunyuanConfig(Config):
    QK_NORM = "rotated heads"
    ONLY = {
        "use_cla": (False,),
        "use_mla": (False,),
        "use_qk_norm": (True,),
        "use_rotary_pos_emb": (True,),
        "norm_type": ("rms", "hf_rms"),
    }

    rms_norm_eps: float = 1e-5


class Model(Decoder):
    CONFIG = HunyuanConfig
    RENAMES = {"q_norm": "query_layernorm", "k_norm": "key_layernorm"}
