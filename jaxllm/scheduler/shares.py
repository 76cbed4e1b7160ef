"""Fair shares: how much one tenant may keep while other tenants want some.

A tenant is all that one client asked for at once: its prompts, with their samples and beams. A
share only decides who gives way. What nobody else wants, any tenant may use.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Step

# However many tenants there are, each may keep an eighth of the rows and of the cache, so that an
# ordinary request for a few samples or beams is not split up on a busy server.
MOST_PARTS = 8
FULL_STEPS = 3  # how many steps a tenant's prompts may fill before they let the others' go first


class Shares:
    def __init__(self) -> None:
        self._sizes = Counter[Hashable]()  # how many queued sequences each tenant has
        self._several: set[Hashable] = set()  # the tenants that have more than one
        self._full_steps = Counter[Hashable]()
        self._greedy: set[Hashable] = set()  # the tenants that have filled FULL_STEPS
        self._greedy_go_last = True

    @property
    def contested(self) -> bool:
        """Whether any tenant can be over its share."""
        return len(self._sizes) > 1 and bool(self._several)

    def join(self, tenant: Hashable) -> None:
        self._sizes[tenant] += 1
        if self._sizes[tenant] > 1:
            self._several.add(tenant)

    def leave(self, tenant: Hashable) -> None:
        self._sizes[tenant] -= 1
        if self._sizes[tenant] < 2:
            self._several.discard(tenant)
        if not self._sizes[tenant]:
            del self._sizes[tenant], self._full_steps[tenant]
            self._greedy.discard(tenant)

    def part(self, total: int) -> int:
        """Each tenant's share of `total` rows or tokens."""
        return max(total // min(len(self._sizes), MOST_PARTS), 1)

    def excess(self, queued: Iterable[Sequence], rows: int, cache_tokens: int) -> set[Sequence]:
        """The sequences past their tenant's share. Each tenant's first is within it at any size.

        One that only waits for its siblings is excess too, so that they can have its row.
        """
        most_rows, most_tokens = self.part(rows), self.part(cache_tokens)
        excess, several = set[Sequence](), self._several
        taken: dict[Hashable, tuple[int, int]] = {}
        for sequence in [s for s in queued if s.tenant in several]:
            if sequence.awaits_siblings:
                excess.add(sequence)
                continue
            count, tokens = taken.get(sequence.tenant, (0, 0))
            tokens += len(sequence.tokens)
            if count and (count >= most_rows or tokens > most_tokens):
                excess.add(sequence)
            taken[sequence.tenant] = count + 1 + sequence.num_forks, tokens
        return excess

    def going_last(self) -> set[Hashable]:
        """The tenants whose prompts get only what the others leave of the next step's budget."""
        return self._greedy if self._greedy_go_last and len(self._sizes) > 1 else set()

    def record(self, step: Step, budget: int) -> None:
        """Takes a step that has used its whole budget, or in which some tenant went last.

        Tenants that went last and got under half of it keep their places in the next step.
        """
        spent = Counter[Hashable]()
        for chunk in step.chunks:
            if len(chunk.tokens) > 1:
                spent[chunk.sequence.tenant] += len(chunk.tokens)
        left_to_greedy = sum(spent[tenant] for tenant in self._greedy)
        self._greedy_go_last = not self.going_last() or 2 * left_to_greedy >= budget
        for tenant, count in spent.items():
            if 2 * count > budget:
                self._full_steps[tenant] += 1
                if self._full_steps[tenant] >= FULL_STEPS:
                    self._greedy.add(tenant)
