"""Fair shares: how much one group of sequences may keep while other groups want some.

A group is all that one client asked for at once: its prompts, with their samples and beams. A
share only decides who gives way. What nobody else wants, any group may use.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Step

# However many groups there are, each may keep an eighth of the seats and of the blocks, so that an
# ordinary request for a few samples or beams is not split up on a busy server.
MOST_PARTS = 8
FULL_STEPS = 3  # how many steps a group's prompts may fill before they let the others' go first


class Shares:
    def __init__(self) -> None:
        self._sizes = Counter[Hashable]()  # how many queued sequences each group has
        self._several: set[Hashable] = set()  # the groups that have more than one
        self._full_steps = Counter[Hashable]()
        self._greedy: set[Hashable] = set()  # the groups that have filled FULL_STEPS
        self._greedy_go_last = True

    @property
    def contested(self) -> bool:
        """Whether any group can be over its share."""
        return len(self._sizes) > 1 and bool(self._several)

    def join(self, group: Hashable) -> None:
        self._sizes[group] += 1
        if self._sizes[group] > 1:
            self._several.add(group)

    def leave(self, group: Hashable) -> None:
        self._sizes[group] -= 1
        if self._sizes[group] < 2:
            self._several.discard(group)
        if not self._sizes[group]:
            del self._sizes[group], self._full_steps[group]
            self._greedy.discard(group)

    def part(self, total: int) -> int:
        """Each group's share of `total` seats or blocks."""
        return max(total // min(len(self._sizes), MOST_PARTS), 1)

    def excess(
        self, queued: Iterable[Sequence], seats: int, blocks: int, block_size: int
    ) -> set[Sequence]:
        """The sequences past their group's share. Each group's first is within it at any size.

        A beam that only waits for its siblings is excess too, so that they can have its seat.
        """
        most_seats, most_tokens = self.part(seats), self.part(blocks) * block_size
        excess, several = set[Sequence](), self._several
        taken: dict[Hashable, tuple[int, int]] = {}
        for sequence in [s for s in queued if s.group in several]:
            if sequence.awaits_siblings:
                excess.add(sequence)
                continue
            count, tokens = taken.get(sequence.group, (0, 0))
            tokens += len(sequence.tokens)
            if count and (count >= most_seats or tokens > most_tokens):
                excess.add(sequence)
            taken[sequence.group] = count + 1 + sequence.num_forks, tokens
        return excess

    def going_last(self) -> set[Hashable]:
        """The groups whose prompts get only what the others leave of the next step's budget."""
        return self._greedy if self._greedy_go_last and len(self._sizes) > 1 else set()

    def record(self, step: Step, budget: int) -> None:
        """Takes a step that has used its whole budget, or in which some group went last.

        Groups that went last and got under half of it keep their places in the next step.
        """
        spent = Counter[Hashable]()
        for chunk in step.chunks:
            if len(chunk.tokens) > 1:
                spent[chunk.sequence.group] += len(chunk.tokens)
        left_to_greedy = sum(spent[group] for group in self._greedy)
        self._greedy_go_last = not self.going_last() or 2 * left_to_greedy >= budget
        for group, count in spent.items():
            if 2 * count > budget:
                self._full_steps[group] += 1
                if self._full_steps[group] >= FULL_STEPS:
                    self._greedy.add(group)
