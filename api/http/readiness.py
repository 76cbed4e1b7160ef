"""Whether a proxy should send requests here. That ends some time before the server stops."""

import math
import time
from dataclasses import dataclass

USUAL_DELAY = 5  # seconds
WATCHED_SECONDS = 60  # since /ready was last asked, within which a proxy is taken to be watching


@dataclass
class Readiness:
    delay: float | None  # --shutdown-delay
    last_asked: float = -math.inf
    stops_at: float = math.inf

    @property
    def is_leaving(self) -> bool:
        return self.stops_at < math.inf

    def ask(self) -> bool:
        self.last_asked = time.monotonic()
        return not self.is_leaving

    def leave(self) -> float:
        """Returns the seconds for which requests should still be taken."""
        now, delay = time.monotonic(), self.delay
        if delay is None:
            delay = USUAL_DELAY if now < self.last_asked + WATCHED_SECONDS else 0
        self.stops_at = now + delay
        return delay
