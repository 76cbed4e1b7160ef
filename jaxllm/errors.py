"""The errors that are meant for users. Each message names the thing, the value and the way out."""

import reprlib

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring, _brief.maxother = 2, 100, 100


class JaxllmError(Exception):
    """Something that the user can put right. The command line shows it as one line."""


class RequestError(JaxllmError, ValueError):
    """One request is invalid. `param` and `code` fill the fields of an OpenAI error."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextError(RequestError):
    """A prompt has `count` tokens or more, where only `most` fit."""

    def __init__(self, message: str, count: int, most: int) -> None:
        super().__init__(message, "prompt", "context_length_exceeded")
        self.count, self.most = count, most

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.count, self.most)


class ArgumentError(JaxllmError, ValueError):
    """An argument of a function has the wrong shape, type or value."""


class EngineError(JaxllmError):
    """The engine failed on a valid request."""


class OverloadError(JaxllmError):
    """The queue is full."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return _cut(next(iter(str(error).strip().splitlines()), type(error).__name__), 400)


def brief(value: object) -> str:
    """The repr of a value from a file, short enough to quote however large the value is."""
    return _cut(_brief.repr(value), 120)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
