"""The engine's options, declared once for the command line and for `LLM(...)`."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin

import msgspec
from cyclopts import Parameter

from jaxllm.errors import JaxllmError, first_line

MOST_DRAFTED = 64
# These options are held as JSON text, which keeps them hashable. In Python each may be a dict.
JSON_OBJECTS = (
    "default_chat_template_kwargs",
    "hf_overrides",
    "mm_processor_kwargs",
    "override_generation_config",
)
SEVERAL = Parameter(consume_multiple=True, json_list=True, negative=(), show_default=False)
# vLLM's names
ToolCallParser = Literal[
    "auto",
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "hermes",
    "kimi_k2",
    "llama3_json",
    "mistral",
    "openai",
    "pythonic",
    "qwen3_coder",
    "qwen3_xml",
]
ReasoningParser = Literal[
    "auto",
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "kimi_k2",
    "mistral",
    "openai_gptoss",
    "qwen3",
    "none",
]


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None = None
    """ngram, draft_model, or mtp for the model's own multi-token prediction head."""
    model: str | None = None
    """The draft model: a hub id, a folder or a GGUF file."""
    num_speculative_tokens: Annotated[int | None, Parameter(name_transform=str)] = None
    """The most draft tokens for a sequence in one step."""
    revision: str | None = None
    """The draft model's branch, tag or commit."""
    quantization: Literal["fp8", "int8", "int4"] | None = None
    """Rounds the draft model's weights. By default, as --quantization, or to int8 on a CPU."""
    # vLLM's bounds on an n-gram's length. Here the length adapts, so they change nothing.
    prompt_lookup_min: Annotated[int | None, Parameter(name_transform=str, show=False)] = None
    prompt_lookup_max: Annotated[int | None, Parameter(name_transform=str, show=False)] = None

    def __post_init__(self) -> None:
        method = self.method or ("draft_model" if self.model else None)
        if str(method).endswith("_mtp"):  # vLLM has a name for each family's
            method = "mtp"
        if method not in ("ngram", "draft_model", "mtp"):
            raise JaxllmError(
                f"--speculative-config has the method {self.method!r}; it must be ngram, "
                "draft_model or mtp"
            )
        if (method == "draft_model") != bool(self.model):
            verb = "takes no" if self.model else "needs a"
            raise JaxllmError(f"--speculative-config with the method {method} {verb} model")
        count = self.num_speculative_tokens
        if count is not None and not 0 < count <= MOST_DRAFTED:
            raise JaxllmError(
                f"--speculative-config has num_speculative_tokens {count}; it must be from 1 to "
                f"{MOST_DRAFTED}"
            )
        object.__setattr__(self, "method", method)


@dataclass(frozen=True, kw_only=True)
class MediaLimits:
    image: int = 64
    """The most images in a prompt. With 0, the vision tower is not loaded."""
    # vLLM's other kinds, which are never taken.
    video: Annotated[int, Parameter(show=False)] = 0
    audio: Annotated[int, Parameter(show=False)] = 0

    def __post_init__(self) -> None:
        if self.image < 0:
            raise JaxllmError(f"--limit-mm-per-prompt has {self.image} images; the least is 0")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = None
    """The branch, tag or commit of a model on the hub."""
    hf_token_path: Path | None = None
    """A file that holds a Hugging Face token. By default, HF_TOKEN or the token saved by login."""
    hf_overrides: str | None = None
    """Changes to the checkpoint's config.json, as JSON, such as {"rope_theta": 1000000}."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type that weights are kept in. auto is the checkpoint's own, if the device has it."""
    quantization: Literal["fp8", "int8", "int4"] | None = None
    """Rounds the large matrices while loading. A quantized checkpoint needs no such option."""
    lora_modules: Annotated[tuple[str, ...], SEVERAL] = ()
    """LoRA adapters for requests to choose from. Each is NAME=PATH: a PEFT folder or hub id."""
    max_loras: int | None = None
    """With --allow-runtime-lora-updating, the room for adapters beside those. By default, 4."""
    max_lora_rank: int = 16
    """The highest rank of an adapter that is loaded at run time."""
    kv_cache_dtype: Literal["auto", "float32", "fp8_e5m2", "fp8_e4m3", "int8"] = "auto"
    """The type that keys and values are kept in. auto is the weights' type."""
    max_model_len: int | None = None
    """The most tokens in a prompt and its output. By default, the model's limit or what fits."""
    max_num_seqs: int = 256
    """The most sequences that run at once."""
    max_num_batched_tokens: int | None = None
    """The most tokens in one step. By default, 2048, or for most models 512 on a CPU or a Mac."""
    block_size: int = 16
    """Tokens in a cache block; a multiple of 8."""
    num_blocks: int | None = None
    """Cache blocks for each layer. By default, what max-num-seqs contexts need, or what fits."""
    gpu_memory_utilization: float = 0.9
    """The share of the GPU's memory (on a CPU or a Mac, of the available RAM) that may be used."""
    swap_space: float = 0
    """GiB of host memory for the blocks of preempted sequences, which are otherwise recomputed."""
    async_scheduling: bool = True
    """Prepare and launch each step while the last one runs."""
    speculative_tokens: int | None = None
    """For speculative decoding: the most tokens that a step drafts for a sequence. By default, 8
    on the cpu backend or with --speculative-config, and otherwise 0."""
    speculative_config: SpeculativeConfig | None = None
    """What drafts them, as JSON, such as {"model": "a small model"} or {"method": "mtp"}."""
    enable_prefix_caching: bool = True
    """Reuse the cache blocks of prompts that start alike."""
    chat_template: Path | None = None
    """In place of the checkpoint's: a Jinja file, or llama-2, chatml, vicuna, alpaca or plain."""
    default_chat_template_kwargs: str | None = None
    """Variables for the template, as JSON, such as {"enable_thinking": false}. A request's win."""
    tool_call_parser: ToolCallParser = "auto"
    """How the model writes tool calls. auto finds out from the chat template."""
    reasoning_parser: ReasoningParser = "auto"
    """How the model marks its reasoning. auto finds out from its template and its vocabulary."""
    language_model_only: bool = False
    """Leave a multimodal model's vision tower out, and serve only text."""
    limit_mm_per_prompt: MediaLimits = MediaLimits()
    """As JSON, such as {"image": 4}."""
    mm_processor_kwargs: str | None = None
    """Changes to the image processor's settings, as JSON, such as {"max_pixels": 1000000}."""
    allowed_media_domains: Annotated[tuple[str, ...], SEVERAL] = ()
    """The hosts that images may be fetched from, each with an optional :PORT. By default, none."""
    allowed_local_media_path: str | None = None
    """The folder under which file: URLs may name images. By default, none."""
    generation_config: str = "auto"
    """auto takes sampling defaults from generation_config.json, a folder from the file in it, and
    vllm leaves them neutral. auto does too, on parameters that the caller has loaded."""
    override_generation_config: str | None = None
    """Sampling defaults in place of those, as JSON, such as {"temperature": 0.5}."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """Whether logprobs are the model's own, or those after penalties, temperature and filters."""
    seed: Annotated[int | None, Parameter(parse=False)] = None  # some commands have their own
    """Seeds the sequence of seeds for requests that have none. By default, those are random."""
    tensor_parallel_size: int = 1
    """The number of devices, on all hosts together, that share each layer and the cache."""
    enable_expert_parallel: bool = False
    """Give each of those devices some whole experts, in place of a part of every expert."""
    backend: str = "auto"
    """cpu (C++ kernels), pallas (NVIDIA), pallas-interpret, metal (Apple), xla (plain JAX), or one
    that a package has registered. auto takes the fastest."""
    batch_invariant: bool = False
    """On a GPU, give each request the same bits under any load, as the cpu backend always does.
    VLLM_BATCH_INVARIANT=1 sets it too."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                self._refuse(name, f"one of {', '.join(get_args(field.type))}")
            if value is None and field.default is None:
                continue
            if name == "speculative_tokens":
                if not (isinstance(value, int) and 0 <= value <= MOST_DRAFTED):
                    self._refuse(name, f"from 0 to {MOST_DRAFTED}")
            elif name == "seed":
                if not isinstance(value, int):
                    self._refuse(name, "an integer")
            elif field.type in (int, int | None) and not (isinstance(value, int) and value > 0):
                self._refuse(name, "a positive integer")
            if field.type == Path | None:
                object.__setattr__(self, name, Path(value).expanduser())
        object.__setattr__(self, "lora_modules", _lora_modules(self.lora_modules))
        kinds = {"speculative_config": SpeculativeConfig, "limit_mm_per_prompt": MediaLimits}
        for name, kind in kinds.items():
            object.__setattr__(self, name, _from_json(name, kind, getattr(self, name)))
        for name in JSON_OBJECTS:
            object.__setattr__(self, name, self._as_json(name))
        self._check_media()
        if self.generation_config not in ("auto", "vllm") and not self.generation_file.is_file():
            self._refuse("generation_config", "auto, vllm or a folder with generation_config.json")
        if self.parsed("default_chat_template_kwargs").keys() & {"messages", "tools"}:
            self._refuse("default_chat_template_kwargs", "free of the keys messages and tools")
        if self.quantization not in (None, "fp8", "int8", "int4"):
            self._refuse("quantization", "fp8, int8 or int4")
        if self.block_size % 8:
            self._refuse("block_size", "a multiple of 8")
        if not (isinstance(self.swap_space, int | float) and 0 <= self.swap_space < math.inf):
            self._refuse("swap_space", "a number of at least 0")
        if not 0 < self.gpu_memory_utilization <= 1:
            self._refuse("gpu_memory_utilization", "above 0 and at most 1")

    @property
    def adapters(self) -> dict[str, str]:
        """Each adapter's folder or hub id, by its name."""
        return dict(entry.split("=", 1) for entry in self.lora_modules)

    @property
    def images(self) -> dict[str, Any] | None:
        """The changes to the image processor's settings, or None if no images are taken."""
        if self.language_model_only or not self.limit_mm_per_prompt.image:
            return None
        return self.parsed("mm_processor_kwargs")

    @property
    def generation_file(self) -> Path:
        """For a `generation_config` that names a folder."""
        return Path(self.generation_config).expanduser() / "generation_config.json"

    @property
    def media_folder(self) -> Path | None:
        """An empty value, as from a variable that was never set, does not mean this folder."""
        given = self.allowed_local_media_path
        return Path(given).expanduser().resolve() if given else None

    def parsed(self, name: str) -> dict[str, Any]:
        """The value of one of JSON_OBJECTS."""
        return dict(json.loads(getattr(self, name) or "{}"))

    def _as_json(self, name: str) -> str | None:
        given = getattr(self, name) or {}
        try:
            given = json.loads(given) if isinstance(given, str) else given
            return json.dumps(given) if msgspec.convert(given, dict) else None
        except (TypeError, ValueError, msgspec.ValidationError):
            self._refuse(name, "a JSON object")

    def _check_media(self) -> None:
        """In Python, the domains may be one string."""
        domains = self.allowed_media_domains or ()
        object.__setattr__(self, "limit_mm_per_prompt", self.limit_mm_per_prompt or MediaLimits())
        hosts = tuple(map(str.lower, [domains] if isinstance(domains, str) else domains))
        if not all(re.fullmatch(r"[^/*@\s]+", host) for host in hosts):
            self._refuse("allowed_media_domains", "host names, with no scheme, path or *")
        object.__setattr__(self, "allowed_media_domains", hosts)
        if self.media_folder and not self.media_folder.is_dir():
            self._refuse("allowed_local_media_path", "a folder")

    def _refuse(self, name: str, expected: str) -> NoReturn:
        flag = name.replace("_", "-")
        raise JaxllmError(f"--{flag} is {getattr(self, name)!r}; it must be {expected}")


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    nnodes: int = 1
    """The number of hosts that serve the model together. Each runs the same command."""
    node_rank: int = 0
    """This host's number among them. Rank 0 serves HTTP."""
    master_addr: str = "127.0.0.1"
    """The address of rank 0's host."""
    master_port: int = 29501
    """The port on which rank 0 waits for the others."""

    def __post_init__(self) -> None:
        for name, least, most in (
            ("nnodes", 1, 2**16),
            ("node_rank", 0, self.nnodes - 1),
            ("master_port", 1, 2**16 - 1),
        ):
            if not least <= (value := getattr(self, name)) <= most:
                flag = name.replace("_", "-")
                raise JaxllmError(f"--{flag} is {value}; it must be from {least} to {most}")


def _lora_modules(given: Any) -> tuple[str, ...]:
    """In Python they may also be one NAME=PATH, or a dict of paths by name."""
    if isinstance(given, Mapping):
        if odd := [name for name in given if "=" in str(name)]:
            raise JaxllmError(f"--lora-modules has the name {odd[0]!r}; a name cannot contain =")
        given = [f"{name}={path}" for name, path in given.items()]
    several = isinstance(given, Iterable) and not isinstance(given, str)
    entries, names = tuple(given) if several else () if given is None else (given,), set()
    for entry in entries:
        name, _, path = entry.partition("=") if isinstance(entry, str) else ("", "", "")
        if not (name and path):
            raise JaxllmError(f"--lora-modules has {entry!r}; each must be NAME=PATH")
        if name in names:
            raise JaxllmError(f"--lora-modules has the name {name!r} twice")
        names.add(name)
    return entries


def _from_json(name: str, kind: Any, given: Any) -> Any:
    """In Python, an option that is a dataclass may also be a dict, or JSON."""
    if given is None or isinstance(given, kind):
        return given
    try:
        keys = json.loads(given) if isinstance(given, str) else given
        known = [field.name for field in fields(kind)]
        if unknown := [key for key in msgspec.convert(keys, dict) if key not in known]:
            raise ValueError(f"{unknown[0]!r} is not supported; the keys are {', '.join(known)}")
        return msgspec.convert(keys, kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise JaxllmError(f"--{name.replace('_', '-')}: {first_line(error)}") from None
