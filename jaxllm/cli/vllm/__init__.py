"""Rewrites a command line that was written for vLLM, before our own parser reads it."""

from collections.abc import Mapping, Sequence

from jaxllm.cli.vllm import flags, values
from jaxllm.cli.vllm.syntax import Arity, CommandLine, arities, read_command_line
from jaxllm.errors import JaxllmError, brief

KNOWN_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_API_KEY",
    "VLLM_BATCH_INVARIANT",
    "VLLM_CACHE_ROOT",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "VLLM_LOGGING_LEVEL",
}


def translate(
    words: Sequence[str], groups: Sequence[type], environment: Mapping[str, str]
) -> CommandLine:
    """`groups` are the dataclasses of the command's own options."""
    own = arities(groups) | {"seed": Arity.ONE}
    line = read_command_line(words, flags.ARITIES | own, flags.SPELLINGS)
    values.convert(line)
    _refuse(line)
    _read_environment(line, environment, own)
    line.ignored += [f"--{name}" for name in line.options if name not in own]
    line.options = {name: given for name, given in line.options.items() if name in own}
    if line.ignored:
        line.notes.append(f"These are vLLM's, and have no effect here: {', '.join(line.ignored)}")
    return line


def _refuse(line: CommandLine) -> None:
    for name, given in line.options.items():
        usual, reason = flags.LACKING.get(name, ((), None))
        if reason and not (len(given) == 1 and given[0] in usual):
            shown = f" {brief(given[0])}" if given and usual and usual != flags.OFF else ""
            raise JaxllmError(f"--{name}{shown} is not supported: {reason}")
    if line.unknown:
        raise JaxllmError(
            f"there is no option {brief(line.unknown[0])}, and it is not known to be safe to ignore"
        )


def _read_environment(
    line: CommandLine, environment: Mapping[str, str], own: Mapping[str, Arity]
) -> None:
    def is_set(name: str) -> bool:
        return environment.get(name, "").strip().lower() in ("1", "true")

    if is_set("VLLM_USE_MODELSCOPE") and not line.names_local_model:
        raise JaxllmError(
            "VLLM_USE_MODELSCOPE is not supported: a name on Hugging Face may be someone else's "
            "model. Download the model and give its folder, or unset the variable"
        )
    flag = "allow-runtime-lora-updating"
    if flag in own and is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING") and line.is_on("enable-lora"):
        del line.options["enable-lora"]
        line.options.setdefault(flag, ["true"])
    unused = environment.keys() - KNOWN_VARIABLES
    line.ignored += sorted(name for name in unused if name.startswith("VLLM_"))
