"""The scheduler's side of speculative decoding: how many draft tokens a step takes, and whose.

A step computes the drafts behind a sequence's last token, and draws a token after each as it always
would. Drafts are accepted only as far as those draws agree, so they never change the output.
"""

from dataclasses import dataclass

from jaxllm.scheduler.kv.manager import CacheManager
from jaxllm.scheduler.sequence import PLACEHOLDER
from jaxllm.scheduler.step import Step
from jaxllm.spec_decode.ngram import NgramProposer
from jaxllm.spec_decode.proposer import Proposer


@dataclass
class Speculation:
    max_drafts: int = 0  # for one sequence in one step
    # A step of up to this many tokens spends its time on reading the weights, and so has
    # arithmetic to spare.
    cheap_tokens: int = 0
    proposer: type[Proposer] = NgramProposer
    num_drafted: int = 0  # tokens so far
    num_accepted: int = 0

    @property
    def largest_step(self) -> int:
        """The most tokens in a step that has drafts."""
        return max(self.cheap_tokens, self.max_drafts + 1) if self.max_drafts else 0

    @property
    def most_sequences(self) -> int:
        """The most tokens that a step may have before its drafts, and so the most sequences."""
        return self.cheap_tokens // 4

    def add_drafts(self, step: Step, cache: CacheManager, budget: int) -> None:
        """Adds drafts to the chunks that decode, if the step is small."""
        largest = min(self.largest_step, budget) if step.num_tokens <= self.most_sequences else 0
        for index, chunk in enumerate(step.chunks if largest > step.num_tokens else ()):
            sequence, end = chunk.sequence, chunk.start + 1
            if len(chunk.tokens) > 1 or not chunk.samples:
                continue
            if sequence.num_forks or not sequence.takes_drafts:
                continue
            sharers = len(step.chunks) - index if self.proposer.ALWAYS_DRAFTS else 1
            room = -(-(largest - step.num_tokens) // sharers)
            most = min(self.max_drafts, room, sequence.max_len - 1 - end, cache.draft_room(chunk))
            if most <= 0:
                continue
            sequence.proposer = sequence.proposer or self.proposer()
            unknown = chunk.tokens[0] == PLACEHOLDER
            if drafts := sequence.proposer.propose(sequence.tokens, end - unknown, unknown, most):
                chunk.tokens += drafts
                cache.add_drafts(chunk)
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
                cache.keep_drafts(sequence, accepted)
