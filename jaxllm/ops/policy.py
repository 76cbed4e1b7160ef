"""The defaults and sizes that suit a device. A backend gives them, and the engine only reads."""

import math
from dataclasses import dataclass
from typing import Literal

# The programs that turn hidden states into tokens. Each can serve the rows of those before it.
# "greedy" takes the best token, "plain" also draws, "adjusting" also applies penalties, biases and
# min-p, and "detailed" also reports top logprobs.
HeadName = Literal["greedy", "plain", "adjusting", "detailed"]


@dataclass(frozen=True, kw_only=True)
class EnginePolicy:
    """The defaults are those of an accelerator."""

    # The default --max-num-batched-tokens, and that of a model whose encoder takes a whole prompt.
    token_budget: int = 2048
    encoder_token_budget: int = 2048
    patch_budget: int = 16_384  # the most that a vision tower encodes for a step, or else one tile
    # Whether a tower attends with plain matmuls, since no paged kernel lets a query see ahead.
    towers_attend_densely: bool = True
    # The default --speculative-tokens. It is positive only on a backend with batch invariance,
    # where speculative decoding changes no bit of a result.
    draft_tokens: int = 0
    # What a draft model's weights are rounded to by default, where reading them takes its time.
    draft_quantization: Literal["int8"] | None = None
    # A step of up to this many tokens is bound by reading the weights, so drafts are nearly free.
    cheap_tokens: int = 128
    free_tokens: int = 128  # a step of up to this many takes hardly longer than a step of one
    # The heads to compile beside "detailed", the cheapest first. "adjusting" branches on the
    # device, which makes a GPU wait for the host.
    heads: tuple[HeadName, ...] = ("plain",)
    # The row buckets of those heads, below the largest. None means the backend's `buckets`.
    head_rows: tuple[int, ...] | None = None
    # The detailed head works on padding too, so it takes a step's rows in pieces of these sizes.
    # Each is just large enough to pay for reading the head's weights again.
    detailed_rows: tuple[int, ...] = (1, 16, 128)
    # In a step of more tokens than this, the last layer skips the tokens that no head reads. That
    # saves time only if the kernels skip padding.
    skip_unread_above: float = math.inf
    prefill_chunk: int = 4096  # how many prompt tokens `generate` computes at a time
    # The default pool holds no more sequences of the full context than this.
    pool_sequences: float = math.inf
    compile_threads: int = 4  # each holds a whole program in memory
    # Whether to keep whole executables, so that a warm start neither traces nor lowers.
    keeps_executables: bool = False


ACCELERATOR = EnginePolicy()
HOST = EnginePolicy(
    token_budget=512,
    patch_budget=1024,
    cheap_tokens=16,
    free_tokens=3,
    detailed_rows=(1, 4, 16),
    prefill_chunk=512,
)
