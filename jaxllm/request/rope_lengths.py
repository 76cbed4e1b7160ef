"""How a RoPE that depends on the sequence's length, such as LongRoPE, limits reuse of the cache."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from jaxllm.layers.rope import Rope


@dataclass(frozen=True)
class RopeLengths:
    """In a sequence that is planned to be longer than `short`, all tokens get other keys.

    If the RoPE `switches`, those are the same for every such length, and a sequence that grows past
    `short` is computed again. Otherwise they differ for each planned length.
    """

    short: int | None = None
    switches: bool = False

    @classmethod
    def of(cls, ropes: Collection[Rope]) -> Self:
        short = min(filter(None, (rope.short_length for rope in ropes)), default=None)
        return cls(short, any(rope.switches for rope in ropes))

    def salt(self, planned: int) -> bytes:
        """Sequences can share blocks only if this is the same."""
        if self.short is None or planned <= self.short:
            return b""
        return b"long" if self.switches else str(planned).encode()

    def switch_position(self, planned: int) -> int | None:
        """The position of the token with which a sequence will have to be computed again."""
        return self.short if self.switches and not self.salt(planned) else None
