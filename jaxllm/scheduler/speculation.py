"""The scheduler's side of speculative decoding: how many draft tokens a step takes, and whose.

A step computes the drafts behind a sequence's last token, and draws a token after each as it always
would. Drafts are accepted only as far as those draws agree, so they never change the output.
"""

from dataclasses import dataclass

from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.sequence import PLACEHOLDER
from jaxllm.scheduler.step import Step


@dataclass
class Speculation:
    max_drafts: int = 0  # for one sequence in one step
    # A step of up to this many tokens spends its time on reading the weights, and so has
    # arithmetic to spare.
    cheap_tokens: int = 0
    num_drafted: int = 0  # tokens so far
    num_accepted: int = 0

    @property
    def largest_step(self) -> int:
        """The most tokens in a step that has drafts."""
        return max(self.cheap_tokens, self.max_drafts + 1) if self.max_drafts else 0

    def add_drafts(self, step: Step, cache: CacheManager, budget: int) -> None:
        """Adds drafts to the chunks that decode, if the step is small."""
        largest = min(self.largest_step, budget) if 4 * step.num_tokens <= self.cheap_tokens else 0
        for index, chunk in enumerate(step.chunks if largest > step.num_tokens else ()):
            sequence, end = chunk.sequence, chunk.start + 1
            if len(chunk.tokens) > 1 or not chunk.samples or sequence.num_forks:
                continue
            length = min(sequence.max_len - 1, cache.draft_room(chunk))
            most = min(self.max_drafts, largest - step.num_tokens, length - end)
            if most <= 0 or not sequence.proposer:
                continue
            unknown = chunk.tokens[0] == PLACEHOLDER
            if drafts := sequence.proposer.propose(sequence.tokens, end - unknown, unknown, most):
                cache.resize(sequence, end + len(drafts))
                chunk.tokens += drafts
                step.drafted.append(index)
                step.num_tokens += len(drafts)

    def commit(self, step: Step, cache: CacheManager) -> None:
        """Keeps in the cache the drafts that have become their sequences' tokens."""
        for chunk in (step.chunks[index] for index in step.drafted):
            sequence = chunk.sequence
            accepted = len(sequence.tokens) - chunk.start - 2
            self.num_drafted += len(chunk.tokens) - 1
            self.num_accepted += accepted
            assert sequence.proposer
            sequence.proposer.observe(accepted)
            if sequence.allocation:  # it has not ended or paused
                sequence.num_computed += accepted
                cache.resize(sequence, sequence.num_computed)
