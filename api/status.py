"""Logs one line of statistics every few seconds, for as long as the engine has work."""

import logging
import time

from jaxllm.engine.engine import Engine

log = logging.getLogger(__name__)

SECONDS = 5


class StatusLog:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last = self._totals()

    def tick(self) -> None:
        """Logs a line if one is due. The server calls it ten times a second."""
        if time.monotonic() - self._last[0] < SECONDS:
            return
        totals, scheduler = self._totals(), self._engine.scheduler
        seconds, computed, generated, prompt, cached, preempted = (
            now - then for now, then in zip(totals, self._last, strict=True)
        )
        self._last = totals
        if computed or self._engine.busy:
            log.info(
                f"Tokens/s: {max(computed - generated, 0) / seconds:,.0f} in, "
                f"{generated / seconds:,.0f} out. Sequences: {len(scheduler.running)} running, "
                f"{len(scheduler.waiting):,} waiting, {preempted:.0f} preempted. "
                f"Cache: {scheduler.cache.usage:.1%} in use, "
                f"{cached / (prompt or 1):.0%} prefix hits."
            )

    def _totals(self) -> tuple[float, ...]:
        stats = self._engine.stats
        return (
            *(time.monotonic(), stats.step_tokens.total, stats.generated_tokens),
            *(stats.prompt_tokens, stats.cached_tokens, self._engine.scheduler.num_preemptions),
        )
