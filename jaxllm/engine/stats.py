"""What the engine has done so far. Only its own thread writes; any may read."""

import bisect
from collections import Counter
from collections.abc import Sequence

from jaxllm.request.request import Request

SECONDS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2.5, 4, 6)]
TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


class Histogram:
    """Takes many equal values at once, so that a step costs the same however many it serves."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float, count: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += count
        self.total += value * count


class Stats:
    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.failed_steps = 0
        self.ended = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.step_tokens = Histogram(TOKENS)
        self.request_prompt_tokens = Histogram(TOKENS)
        self.request_generated_tokens = Histogram(TOKENS)
        self.queue_time, self.prefill_time = Histogram(SECONDS), Histogram(SECONDS)
        self.decode_time, self.total_time = Histogram(SECONDS), Histogram(SECONDS)
        self.first_token_time, self.token_gap = Histogram(SECONDS), Histogram(SECONDS)
        self.time_per_token, self.inference_time = Histogram(SECONDS), Histogram(SECONDS)
        self.longest_output = Histogram(TOKENS)

    def scheduled(self, request: Request, now: float) -> None:
        request.scheduled = now
        self.prompt_tokens += len(request.prompt)
        self.cached_tokens += request.num_cached
        self.queue_time.add(now - request.arrived)

    def generated(self, requests: list[Request], now: float) -> None:
        """`requests` has an entry for each token."""
        self.generated_tokens += len(requests)
        for latest, count in Counter([request.latest for request in requests]).items():
            if latest:
                self.token_gap.add(now - latest, count)
        for request in requests:
            request.num_generated += 1
            request.latest = now
            if not request.first:
                request.first = now
                self.first_token_time.add(now - request.arrived)
                self.prefill_time.add(now - request.scheduled)

    def finished(self, request: Request) -> None:
        self.ended[request.finish_reason] += 1
        if request.finish_reason in ("stop", "length"):
            self.request_prompt_tokens.add(len(request.prompt))
            self.request_generated_tokens.add(request.num_generated)
            self.total_time.add((request.latest or request.scheduled) - request.arrived)
            self.decode_time.add(request.first and request.latest - request.first)
            self.inference_time.add(request.latest and request.latest - request.scheduled)
            later = request.num_generated / (request.params.best_of or 1) - 1
            self.longest_output.add(request.longest_output or later + 1)  # beams grow together
            if later > 0:
                self.time_per_token.add((request.latest - request.first) / later)
