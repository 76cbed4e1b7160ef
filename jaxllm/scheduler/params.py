"""SamplingParams: how one request's tokens are chosen, and when it ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from jaxllm.errors import RequestError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Temperature, top-k and top-p, left as None, come from the model's generation_config.json."""

    max_tokens: int | None = 16
    """The most tokens to generate. None, or more than fit, runs to the end of the context."""
    temperature: float | None = None
    """0 is greedy. 1 if the model has no default."""
    top_k: int | None = None
    """Draw from the k likeliest tokens. 0 and -1 turn it off."""
    top_p: float | None = None
    """Draw from the fewest likeliest tokens whose probabilities reach p. 1 turns it off."""
    seed: int | None = None
    """The same seed and prompt give the same tokens. -1, like None, is a new seed each time."""
    stop: str | Sequence[str] | None = None
    """The output ends just before the first of these strings."""
    ignore_eos: bool = False
    """Go on past the model's end-of-sequence tokens."""

    def __post_init__(self) -> None:
        self._check("max_tokens", Integral, lambda n: n >= 1, "an integer of at least 1")
        self._check("temperature", Real, lambda t: 0 <= t < math.inf, "a number of at least 0")
        self._check("top_k", Integral, lambda k: k >= -1, "a positive integer, or 0 or -1 for off")
        self._check("top_p", Real, lambda p: 0 <= p <= 1, "a number from 0 to 1")
        self._check("seed", Integral, lambda s: -(2**63) <= s < 2**64, "a 64-bit integer")
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(stop, str) for stop in self.stop or ()
        ):
            raise RequestError("stop must be a string or a list of strings", "stop")
        if len(self.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stops):
            raise RequestError(
                f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH:,} characters", "stop"
            )

    @property
    def stops(self) -> tuple[str, ...]:
        """The stop strings, without empty ones."""
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def _check(self, name: str, kind: type, valid: Callable[[Any], bool], expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, kind) and valid(value)):
            raise RequestError(f"{name} is {value!r}; it must be {expected}", name)
