"""A sequence's sampling settings, which the scheduler carries from its request to the runner."""

from typing import NamedTuple

# The runner's tables have room for this much of each sequence.
MAX_BEAMS = 32
MAX_BIASES = 1024
MAX_STOPS = 64  # strings, and as many token ids

Biases = tuple[tuple[int, float], ...]  # tokens, with what is added to their logits


class Sampler(NamedTuple):
    """How a sequence's tokens are chosen, with all defaults filled in."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int = 0  # unsigned, 64 bits
    logits_params: "LogitsParams | None" = None


class LogitsParams(NamedTuple):
    """Settings that cost more passes over the vocabulary."""

    num_prompt_tokens: int
    min_p: float = 0
    repetition: float = 1
    presence: float = 0
    frequency: float = 0
    window: int = 0  # how many of the last tokens the penalties see
    biases: Biases = ()
    banned: tuple[int, ...] = ()
    banned_until: int = 0  # a position
    first_penalized: int = 0  # a position, after any encoder's tokens
    is_beam: bool = False
    reports: bool = False  # ranks and the likeliest tokens, for logprobs or beams

    @property
    def adjusts(self) -> bool:
        """Whether it needs the sequence's earlier tokens, its biases or its bans."""
        return bool(self.window or self.biases or self.banned)
