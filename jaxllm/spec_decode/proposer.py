"""Proposer: what drafts a sequence's next tokens."""

from typing import ClassVar, Protocol


class Proposer(Protocol):
    """Each sequence has its own."""

    ALWAYS_DRAFTS: ClassVar[bool]  # if so, a step's room for drafts is shared out evenly

    def propose(self, tokens: list[int], known: int, skipped: int, most: int) -> list[int]:
        """Up to `most` drafts, to follow the `known` tokens and `skipped` that are being drawn."""

    def observe(self, accepted: int) -> None:
        """Learns how many of its last drafts were accepted."""
