"""Gathers the tensors of each quantized matrix under the name that its plain weight would have."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.checkpoint.quantized import floats, integers
from jaxllm.checkpoint.quantized.scheme import Scheme
from jaxllm.checkpoint.quantized.tensor import QuantizedTensor
from jaxllm.checkpoint.tensors import FLOATS, Tensor
from jaxllm.errors import JaxllmError

# How a name ends, and the role of that tensor.
ROLES = {
    **dict.fromkeys(["weight_packed", "qweight", "_blocks"], "codes"),
    **dict.fromkeys(
        ["weight_scale", "weight_scale_inv", "scales", "_scales", "_scale_inv"], "scales"
    ),
    **dict.fromkeys(["weight_zero_point", "qzeros"], "zero points"),
    **dict.fromkeys(["weight_g_idx", "g_idx"], "groups"),
    "weight_scale_2": "tensor scale",
    "weight_global_scale": "divisor",
}
# An ending with an underscore follows the name of a stack of experts, and any other a module's.
PART = re.compile(rf"(.+?)(?:\.({'|'.join(ROLES)})|(?<=_proj)({'|'.join(ROLES)}))")
# We round activations by their own sizes, if at all, so these calibrated scales are not needed.
UNNEEDED = re.compile(
    r"[._](weight_shape|(input|output|activation|input_global)_(scale|zero_point)|input_scale_ub"
    r"|[qkv]_(zero_point|bias)|q_scale|prob_scale)$"
)
CACHE_SCALE = re.compile(r"(.+?)(?:\.[kv]_proj|\.attn)?\.(k|v|kv)_scale")


class CacheScale(Tensor):
    """It is read as the exponent of the next power of two, by which dividing loses nothing."""

    def expecting(self, shape: tuple[int, ...]) -> Tensor:
        return self

    def read(self) -> Any:
        largest = float(Tensor.map(self).astype(np.float32).max())  # it may have one for each head
        if not 0 < largest < math.inf:
            raise JaxllmError(f"tensor {self.name} is {largest}; {self.file} may be damaged")
        return np.full(1, math.ceil(math.log2(largest)), np.float32)

    map = read

    def read_part(self, dim: int, span: slice) -> Any:
        return self.read()

    def is_spare(self) -> bool:
        return True


class QuantizedBias(Tensor):
    """AutoGPTQ once gave every layer a bias, which is zero where the model has none."""

    def is_spare(self) -> bool:
        return self.dtype in FLOATS and not self.read().any()


def group_tensors(tensors: Mapping[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """A matrix that has no tensor of codes was left alone, and stays as it is."""
    found: dict[str, Tensor] = {}
    matrices: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if UNNEEDED.search(name):
            continue
        if match := CACHE_SCALE.fullmatch(name):
            for letter in match[2]:
                found[f"{match[1]}.{letter}_log2_scale"] = CacheScale(**vars(tensor))
        elif match := PART.fullmatch(name):
            owner = f"{match[1]}.weight" if match[2] else match[1]
            matrices[owner][ROLES[match[2] or match[3]]] = tensor
        elif name.endswith(".bias") and name.removesuffix("bias") + "qweight" in tensors:
            found[name] = QuantizedBias(**vars(tensor))
        else:
            found[name] = tensor

    for name, parts in matrices.items():
        if "codes" not in parts and name in found and found[name].dtype not in FLOATS:
            parts["codes"] = found.pop(name)
        if "codes" not in parts or name in found:  # these will be refused, unless they are unused
            found |= {part.name: part for part in parts.values()}
            continue
        codes, kind = parts["codes"], _packing(parts, scheme)
        if kind is floats.Float8:
            parts.pop("zero points", None)  # which are all zero
        found[name] = kind(codes.file, name, (), codes.dtype, 0, parts=parts, scheme=scheme)
    return found


def _packing(parts: Mapping[str, Tensor], scheme: Scheme) -> type[QuantizedTensor]:
    codes = parts["codes"]
    if codes.name.endswith("qweight"):
        return integers.Awq if scheme.method == "awq" else integers.Gptq
    if codes.dtype == "U8":
        is_mx = parts.get("scales", codes).dtype in floats.EXPONENTS
        return floats.MxFloat4 if is_mx else floats.NvFloat4
    return integers.Compressed if codes.dtype.startswith("I") else floats.Float8
