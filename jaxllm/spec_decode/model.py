"""The proposer for a draft model or an MTP head, whose drafts only the device can make."""

from typing import ClassVar

UNDECIDED = -2  # a draft that the runner fills in, or takes out, before it launches the step


class ModelProposer:
    """It takes all the room that it is offered. See `runner/drafting.py` for the rest."""

    ALWAYS_DRAFTS: ClassVar[bool] = True

    def propose(self, tokens: list[int], known: int, skipped: int, most: int) -> list[int]:
        return [UNDECIDED] * most

    def observe(self, accepted: int) -> None:
        """The model's own confidence says how far to draft."""
