"""What a checkpoint's config says about its quantized weights.

The tensors themselves show which layers were left alone, and how each of the others is packed. The
config gives what they cannot, and lets a format be refused before its weights are downloaded.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from jaxllm.checkpoint.source import CONFIG, Source
from jaxllm.errors import JaxllmError, brief, first_line
from jaxllm.files import read_json
from jaxllm.quantized import GROUP

Fields = Mapping[str, Any]
KEYS = "quantization_config", "compression_config"  # in config.json; the second is older
# ModelOpt and AutoGPTQ once wrote their settings only to files of their own.
OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
MODELOPT_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"
COMPRESSIONS = [
    f"{x}-quantized" for x in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
]


@dataclass(frozen=True)
class Scheme:
    method: str
    # The numbers of rows, and of columns, that may share a scale, other than all of them.
    row_steps: frozenset[int] = frozenset()
    column_steps: frozenset[int] = frozenset()
    bits: frozenset[int] = frozenset()  # that a packed integer may have
    is_asymmetric: bool = False  # whether all of its integers have zero points
    has_act_order: bool = False  # whether GPTQ's groups are scattered over the input features
    lowers_zero_points: bool = False  # GPTQ's first format stores each one less 1
    has_cache_scales: bool = False  # for an FP8 cache


def read_scheme(source: Source, config: Fields) -> Scheme | None:
    """Returns None for a checkpoint that is not quantized. `config` is from config.json."""
    file, fields = CONFIG, next(filter(None, map(config.get, KEYS)), None)
    if fields is None and (own := sorted(OWN_FILES.keys() & source.listing("."))):
        source.fetch(file := own[0])
        fields = read_json(source.folder / file)
        fields = {"quant_method": OWN_FILES[file]} | fields
    if fields is None:
        return None
    try:
        return parse_scheme(msgspec.convert(fields, dict[str, Any]))
    except msgspec.ValidationError as error:
        raise JaxllmError(f"{file}: in its quantization settings: {first_line(error)}") from None
    except _UnsupportedError as error:
        raise JaxllmError(
            f"{file} asks for quantized weights with {error}, which is not supported; take an FP8, "
            "NVFP4, MXFP4, AWQ, GPTQ or GGUF copy, or the unquantized model"
        ) from None


def parse_scheme(fields: Fields) -> Scheme:
    method = fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else None)
    if (read := READERS.get(str(method).lower())) is None:
        _refuse("the quant_method", method)
    scheme = read(fields)
    for size in scheme.column_steps:
        if size % GROUP:
            _refuse("the group size", size)
    return scheme


class _UnsupportedError(Exception):
    pass


def _refuse(what: str, value: Any) -> NoReturn:
    raise _UnsupportedError(f"{what} {brief(value)}")


def _require(what: str, value: Any, allowed: Iterable[Any]) -> None:
    if value not in list(allowed):
        _refuse(what, value)


def _sizes(sizes: Iterable[int | None]) -> frozenset[int]:
    """A size of -1 means a whole row."""
    return frozenset(size for size in sizes if size and size > 0)


class _Float8(msgspec.Struct):
    fmt: str | None = None
    weight_block_size: tuple[int, int] | None = None
    kv_cache_scheme: Any = None


def _fp8(fields: Fields) -> Scheme:
    own = msgspec.convert(fields, _Float8)
    _require("the FP8 type", own.fmt, [None, "e4m3"])
    rows, columns = own.weight_block_size or (None, None)
    return Scheme(
        "fp8", _sizes([rows]), _sizes([columns]), has_cache_scales=bool(own.kv_cache_scheme)
    )


class _Algorithm(msgspec.Struct):
    quant_algo: str | None = None


class _ModelOpt(_Algorithm):
    quantized_layers: dict[str, _Algorithm] | None = None
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None


def _modelopt(fields: Fields) -> Scheme:
    own = msgspec.convert(fields.get("quantization", fields), _ModelOpt)
    layers = (own.quantized_layers or {}).values() if own.quant_algo == "MIXED_PRECISION" else [own]
    for layer in layers:
        _require("ModelOpt's quant_algo", layer.quant_algo, [None, *MODELOPT_ALGORITHMS])
    cache, block = own.kv_cache_quant_algo or own.kv_cache_scheme, _sizes([128])
    return Scheme("modelopt", block, block, has_cache_scales=_is_float8(cache))


def _is_float8(cache: Any) -> bool:
    if isinstance(cache, dict):
        return (cache.get("type"), cache.get("num_bits")) == ("float", 8)
    return bool(cache == "FP8")


class _Weights(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Compressed(msgspec.Struct):
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def _compressed_tensors(fields: Fields) -> Scheme:
    own = msgspec.convert(fields, _Compressed)
    _require("the sparsity format", (own.sparsity_config or {}).get("format"), [None, "dense"])
    if own.transform_config:  # such as SpinQuant's rotations
        _refuse("the transforms", own.transform_config.get("config_groups", own.transform_config))
    rows, columns, bits, symmetries = [], [], [], set()
    for group in (own.config_groups or {}).values():
        if (weights := group.weights) is None:
            continue
        _require("the format", group.format or own.format, [*COMPRESSIONS, "mixed-precision"])
        kind = f"{weights.type}{weights.num_bits}"
        _require("the type", kind, ["float4", "float8", *(f"int{n}" for n in range(2, 9))])
        if weights.type == "float" and not weights.symmetric:
            _refuse("zero points for the type", kind)
        if kind == "float4":
            _require("the FP4 group size", weights.group_size, [16, 32])
            continue
        block = weights.block_structure or (None, weights.group_size)
        rows.append(block[0])
        columns.append(block[1])
        if weights.type == "int":
            bits.append(weights.num_bits)
            symmetries.add(weights.symmetric)
    sizes = _sizes(rows), _sizes(columns), _sizes(bits)
    return Scheme(
        "compressed-tensors",
        *sizes,
        is_asymmetric=symmetries == {False},
        has_cache_scales=_is_float8(own.kv_cache_scheme),
    )


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None


def _awq(fields: Fields) -> Scheme:
    own = msgspec.convert(fields, _Awq)
    _require("AWQ's version", (own.version or own.format or "gemm").lower(), ["gemm"])
    _require("AWQ's bits", own.bits, [4])
    _require("AWQ's zero_point", own.zero_point, [True])
    if own.backend == "llm-awq":
        _refuse("AWQ's backend", own.backend)
    return Scheme("awq", column_steps=_sizes([own.group_size]), bits=_sizes([own.bits]))


class _GptqLayer(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None
    desc_act: bool | None = None


class _Gptq(_GptqLayer):
    static_groups: bool | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = None
    pack_dtype: str | None = None
    dynamic: dict[str, _GptqLayer | bool] | None = None  # settings for some layers
    adapter: Any = None


def _gptq(fields: Fields) -> Scheme:
    own = msgspec.convert(fields, _Gptq)
    format = "marlin" if own.is_marlin_format else own.checkpoint_format or own.format or "gptq"
    _require("GPTQ's checkpoint_format", format, ["gptq", "gptq_v2"])
    _require("GPTQ's pack_dtype", own.pack_dtype, [None, "int32"])
    _require("GPTQ's adapter", own.adapter, [None])
    layers = [own, *(x for x in (own.dynamic or {}).values() if isinstance(x, _GptqLayer))]
    for layer in layers:
        _require("GPTQ's bits", layer.bits or own.bits, [2, 3, 4, 8])
    return Scheme(
        "gptq",
        column_steps=_sizes(layer.group_size for layer in layers),
        bits=_sizes(layer.bits for layer in layers),
        has_act_order=any(layer.desc_act for layer in layers) and not own.static_groups,
        lowers_zero_points=format == "gptq",
    )


READERS: dict[str, Callable[[Fields], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Scheme("mxfp4"),
    "awq": _awq,
    "gptq": _gptq,
}
