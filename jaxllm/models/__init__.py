"""Models as pure Flax functions: shared layers, one decoder, and one small file per family.

The names here are what a family outside the package is built from.
"""

from jaxllm.layers.config import Config
from jaxllm.layers.layer import Layer
from jaxllm.layers.linear import Linear
from jaxllm.layers.mixers.attention import SelfAttention
from jaxllm.layers.mlp import MLP
from jaxllm.layers.norm import Norm
from jaxllm.models.decoder import Decoder
from jaxllm.models.families import register

__all__ = ["MLP", "Config", "Decoder", "Layer", "Linear", "Norm", "SelfAttention", "register"]
