"""What a benchmark sends, and when."""

import itertools
import math
import random
from dataclasses import dataclass

from jaxllm.errors import JaxllmError


@dataclass(frozen=True, kw_only=True)
class Workload:
    input_len: int = 1024
    """Tokens in each prompt."""
    output_len: int = 128
    """Tokens to generate for each, ignoring end-of-sequence."""
    num_prompts: int = 100
    """How many requests to send."""
    request_rate: float = 10
    """Mean arrivals per second, as a Poisson process. inf sends all at once."""
    max_concurrency: int = 32
    """The most requests in flight."""
    vocab_size: int = 30_000
    """Prompts are random token ids below this."""
    seed: int | None = None
    """Fixes the prompts. By default they are new each time, so that no server has them cached."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "seed" and not value > 0:
                raise JaxllmError(f"--{name.replace('_', '-')} is {value}; it must be above 0")

    def prompts(self) -> list[list[int]]:
        rng = random.Random(self.seed)
        ids = range(self.vocab_size // 100, self.vocab_size)  # the lowest ids tend to be special
        return [rng.choices(ids, k=self.input_len) for _ in range(self.num_prompts)]

    def arrivals(self) -> list[float]:
        """Each request's arrival, in seconds from the start. They are the same in every run."""
        if math.isinf(self.request_rate):
            return [0.0] * self.num_prompts
        rng = random.Random(0)
        gaps = [rng.expovariate(self.request_rate) for _ in range(self.num_prompts - 1)]
        return list(itertools.accumulate(gaps, initial=0.0))
