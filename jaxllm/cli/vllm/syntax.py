"""Reads a command line as vLLM's parser does: its spellings, dotted keys and --config files."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any

import yaml

from jaxllm.errors import JaxllmError, brief
from jaxllm.files import read_text

FLAG = re.compile(r"--?[A-Za-z]")
TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Arity(Enum):
    SWITCH = auto()  # whose one value is held as "true" or "false"
    ONE = auto()
    SEVERAL = auto()


@dataclass
class CommandLine:
    positional: list[str] = field(default_factory=list)
    options: dict[str, list[str]] = field(default_factory=dict)  # by their names, without "--"
    unknown: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # lines for the log
    variables: dict[str, str] = field(default_factory=dict)  # to be set in the environment

    @property
    def names_local_model(self) -> bool:
        return any(Path(model).expanduser().exists() for model in self.positional)

    def is_on(self, name: str) -> bool:
        return self.options.get(name) == ["true"]

    def take(self, name: str) -> str | None:
        """Removes an option of one value, and returns that."""
        return self.options.pop(name)[0] if name in self.options else None

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.options.get(name, ["{}"])[0] or "{}")
        except (ValueError, RecursionError) as error:
            raise JaxllmError(f"--{name} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise JaxllmError(f"--{name} is {brief(value)}; it must be a JSON object")
        return value

    def words(self) -> list[str]:
        words = self.positional.copy()
        for name, values in self.options.items():
            for value in values or [""]:
                words += [f"--{name}={value}"] if value else [f"--{name}", ""]
        return words


def arities(groups: Iterable[type]) -> dict[str, Arity]:
    """Those of the options that are fields of these dataclasses."""

    def arity(kind: Any) -> Arity:
        if bool in (kind, getattr(kind, "__origin__", None)):
            return Arity.SWITCH
        return Arity.SEVERAL if "tuple[str, ...]" in str(kind) else Arity.ONE

    return {own.name.replace("_", "-"): arity(own.type) for g in groups for own in fields(g)}


def read_command_line(
    words: Sequence[str], known: Mapping[str, Arity], spellings: Mapping[str, str]
) -> CommandLine:
    """The last value of an option holds, and the command line's hold over a --config file's."""
    line = _read(words, known, spellings)
    if (path := line.take("config")) is not None:
        from_file = _read(list(_words_of_file(Path(path).expanduser())), known, spellings)
        line.options = from_file.options | line.options
        line.unknown += from_file.unknown
        line.positional += from_file.positional
    if (model := line.take("model")) is not None and not line.positional:
        line.positional.append(model)
    if not line.positional and len(line.options.get("served-model-name", ())) > 1:
        line.positional.append(line.options["served-model-name"].pop())
    return line


def _read(
    words: Sequence[str], known: Mapping[str, Arity], spellings: Mapping[str, str]
) -> CommandLine:
    line, rest = CommandLine(), deque(words)
    while rest:
        if not FLAG.match(word := rest.popleft()):
            line.positional += [word] * (word != "--")
            continue
        flag, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        spelt, _, key = flag.replace("_", "-").partition(".")
        name, is_positive = _resolve(spellings.get(spelt, spelt), known)
        arity, values = known.get(name, Arity.SEVERAL), [value] * bool(equals)
        while arity is not Arity.SWITCH and rest and not FLAG.match(rest[0]) and rest[0] != "--":
            if values and (equals or arity is Arity.ONE):
                break
            values.append(rest.popleft())
        if name not in known:
            line.unknown.append(flag)
        elif arity is Arity.SWITCH:
            line.options[name] = [_switch(flag, values, is_positive)]
        elif arity is Arity.SEVERAL:
            line.options[name] = line.options.get(name, []) + (values or [""])
        elif not values:
            raise JaxllmError(f"{flag} needs a value")
        elif key:
            changed = _with_key(line.json(name), key.replace("-", "_").split("."), values[0])
            line.options[name] = [json.dumps(changed)]
        else:
            line.options[name] = values
    return line


def _resolve(flag: str, known: Mapping[str, Arity]) -> tuple[str, bool]:
    """An option's name, and False if it is negated. A unique start of a name will do."""
    name = flag.removeprefix("--")
    if name in known:
        return name, True
    if known.get(positive := name.removeprefix("no-")) is Arity.SWITCH:
        return positive, False
    matches = [own for own in known if own.startswith(name)]
    return matches[0] if len(matches) == 1 else name, True


def _switch(flag: str, values: list[str], is_positive: bool) -> str:
    truth = TRUTHS.get(values[0].lower()) if values else True
    if truth is None:
        raise JaxllmError(f"{flag} is {brief(values[0])}; it takes no value, or true or false")
    return str(truth == is_positive).lower()


def _with_key(section: Any, path: list[str], text: str) -> Any:
    if path:
        section = section if isinstance(section, dict) else {}
        return section | {path[0]: _with_key(section.get(path[0]), path[1:], text)}
    with contextlib.suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def _words_of_file(path: Path) -> Iterator[str]:
    """Scalars stay as they were typed, so that a name such as 1.10 is not read as a number."""
    try:
        text = read_text(path)
        typed, values = yaml.load(text, yaml.BaseLoader) or {}, yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the line itself may hold a key
        where = f" at line {mark.line + 1}" if mark else ""
        raise JaxllmError(f"{path} is not valid YAML{where}") from None
    if not isinstance(values, dict):
        raise JaxllmError(f"{path} must hold options by name, such as `port: 8000`")
    for name, value in values.items():
        flag, given = f"--{str(name).lstrip('-')}", typed.get(name, "")
        if isinstance(value, list) and value:
            yield from (f"{flag}={_word(*pair)}" for pair in zip(value, given, strict=True))
        elif value not in (None, []):
            yield f"{flag}={_word(value, given)}"
        elif re.fullmatch("--api.key", flag):  # one that was left empty must be refused
            yield f"{flag}="


def _word(value: Any, as_typed: Any) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, default=str)
    return str(as_typed)
