"""Turns vLLM's values, and its options that have a counterpart here, into ours."""

import json
import math
import re
from dataclasses import fields
from pathlib import Path

from jaxllm.cli.vllm.syntax import CommandLine
from jaxllm.errors import JaxllmError, brief
from jaxllm.options import SpeculativeConfig

# The formats that a checkpoint states itself.
STORED = """
    auto_awq auto_gptq awq awq_marlin compressed-tensors gguf gptq gptq_marlin modelopt modelopt_fp4
    moe_wna16 mxfp4
""".split()  # noqa: SIM905
# For these, the format is found from the chat template, as it is by default.
OTHER_TOOL_PARSERS = """
    deepseek_v32 deepseek_v4 dots ernie45 functiongemma granite-20b-fc granite4 hunyuan_a13b hy_v3
    inkling internlm jamba ling3 llama4_json longcat mimo minimax minimax_m2 minimax_m3 muse_glimmer
    olmo3 phi4_mini_json poolside_v1 seed_oss step3 step3p5 xlam
""".split()  # noqa: SIM905
OTHER_REASONING_PARSERS = """
    deepseek_v4 ernie45 granite holo2 hunyuan_a13b hy_v3 inkling ling3 mimo minimax_m2 minimax_m3
    muse_glimmer olmo3 poolside_v1 seed_oss step3 step3p5
""".split()  # noqa: SIM905
#: Values with ours, or with None where our default serves.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "block-size": {"1": None},
    "dtype": {"half": "float16", "float": "float32"},
    "kv-cache-dtype": {"fp8": "fp8_e4m3", "bfloat16": None, "float16": None},
    "max-model-len": {"auto": None, "-1": None},
    "quantization": {"int8_per_channel_weight_only": "int8", **dict.fromkeys(STORED)},
    "reasoning-parser": {
        **dict.fromkeys(("nano_v3", "nemotron_v3"), "deepseek_r1"),
        **dict.fromkeys(OTHER_REASONING_PARSERS),
    },
    "tokenizer-mode": dict.fromkeys(("deepseek_v32", "deepseek_v4", "inkling", "mistral")),
    "tool-call-parser": {
        **dict.fromkeys(("lfm2", "llama4_pythonic"), "pythonic"),
        **dict.fromkeys(OTHER_TOOL_PARSERS),
    },
}
FROM_CHECKPOINT = "quantization", "reasoning-parser", "tokenizer-mode", "tool-call-parser"
UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
# Speculative decoding changes only the speed, so a method that we lack is done without.
OTHER_DRAFTERS = "dflash", "dspark", "eagle", "eagle3", "medusa", "mlp_speculator", "suffix"


def convert(line: CommandLine) -> None:
    for step in (_synonyms, _counts, _devices, _drafts, _adapters, _hub, _media, _example_template):
        step(line)


def _synonyms(line: CommandLine) -> None:
    for name, synonyms in SYNONYMS.items():
        if (given := line.options.get(name, [""])[0]) not in synonyms:
            continue
        if ours := synonyms[given]:
            line.options[name] = [ours]
            continue
        del line.options[name]
        if name in FROM_CHECKPOINT:
            line.notes.append(f"In place of --{name} {given}, the checkpoint's own files decide")
        elif name != "max-model-len":
            line.ignored.append(f"--{name} {given}")


def _counts(line: CommandLine) -> None:
    for name in line.options.keys() & {"max-model-len", "max-num-batched-tokens"}:
        if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmgKMG])", line.options[name][0]):
            line.options[name] = [str(round(float(found[1]) * UNITS[found[2]]))]


def _devices(line: CommandLine) -> None:
    """The devices of all kinds of parallelism serve as one tensor-parallel engine."""
    names = [f"{kind}-parallel-size" for kind in ("data", "pipeline", "tensor")]
    if others := [f"--{name}" for name in names[:2] if name in line.options]:
        size = math.prod(_count(name, line.take(name) or "1") for name in names)
        line.options[names[2]] = [str(size)]
        line.notes.append(f"With {' and '.join(others)}, --tensor-parallel-size becomes {size}")
    if line.is_on("headless") and line.options.get("node-rank", ["0"]) == ["0"]:
        raise JaxllmError("--headless is not supported on --node-rank 0, which serves HTTP")
    # Connectors that only offload blocks to the host's memory involve no other server.
    if (transfer := line.json("kv-transfer-config")) and not (
        "Offload" in str(transfer.get("kv_connector")) and transfer.get("kv_role") == "kv_both"
    ):
        raise JaxllmError("--kv-transfer-config is not supported: servers share no KV cache")


def _drafts(line: CommandLine) -> None:
    name = "speculative-config"
    if not (config := line.json(name)):
        return
    method = str(config.get("method"))
    if method in OTHER_DRAFTERS or re.search("(?i)eagle|-assistant$", str(config.get("model"))):
        del line.options[name]
        line.notes.append(f"--{name} has a kind of draft that jaxllm lacks; replies are the same")
        return
    known = {field.name for field in fields(SpeculativeConfig)}
    known -= {"model"} if method.endswith("mtp") else set()
    line.ignored += [f"--{name}.{key}" for key in config if key not in known]
    line.options[name] = [json.dumps({key: config[key] for key in config if key in known})]


def _adapters(line: CommandLine) -> None:
    """vLLM's --max-loras counts those of one batch, and here all that are loaded share a batch."""
    if held := line.take("max-cpu-loras"):
        line.options["max-loras"] = [held]
    for index, entry in enumerate(entries := line.options.get("lora-modules", [])):
        if entry.lstrip().startswith("{"):
            module = CommandLine(options={"lora-modules": [entry]}).json("lora-modules")
            entries[index] = f"{module.get('name', '')}={module.get('path', '')}"


def _hub(line: CommandLine) -> None:
    for name, variable in (("download-dir", "HF_HUB_CACHE"), ("hf-token", "HF_TOKEN")):
        if (value := line.take(name)) and value != "true":
            line.variables[variable] = value
    overrides = line.json("hf-overrides")
    if scaling := line.json("rope-scaling"):
        overrides["rope_scaling"] = scaling
    if theta := line.take("rope-theta"):
        try:
            overrides["rope_theta"] = float(theta)
        except ValueError:
            raise JaxllmError(f"--rope-theta is {brief(theta)}; it must be a number") from None
    line.take("rope-scaling")
    if overrides:
        line.options["hf-overrides"] = [json.dumps(overrides)]


def _media(line: CommandLine) -> None:
    if line.json("media-io-kwargs").get("image"):
        raise JaxllmError(
            "--media-io-kwargs is not supported for images, which are always on white"
        )
    name = "limit-mm-per-prompt"
    if pairs := re.findall(r"(?:^|,)(\w+)=(\d+)", line.options.get(name, [""])[0]):
        line.options[name] = [json.dumps({kind: int(count) for kind, count in pairs})]


def _example_template(line: CommandLine) -> None:
    """vLLM's examples mend tool calls in a checkpoint's template, which jaxllm does by itself."""
    path = Path(line.options.get("chat-template", [""])[0])
    if path.match("examples/tool_chat_template_*.jinja") and not path.exists():
        del line.options["chat-template"]
        line.notes.append(f"There is no {path}, so the checkpoint's own chat template is used")


def _count(name: str, text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise JaxllmError(f"--{name} is {brief(text)}; it must be a positive integer")
    return int(text)
