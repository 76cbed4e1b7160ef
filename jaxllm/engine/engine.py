"""The step loop: schedule, run, and hand each sampled token to its request."""

from jaxllm.engine.request import Delta, Request, RequestFactory
from jaxllm.engine.runner import Runner
from jaxllm.functional.params import adopt_params
from jaxllm.models.decoder import Params
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence


class Engine:
    """One thread at a time drives it; any thread may use `requests` to make work for it."""

    def __init__(self, requests: RequestFactory, scheduler: Scheduler, runner: Runner) -> None:
        self.requests = requests
        self.scheduler = scheduler
        self.runner = runner
        self._owners: dict[Sequence, Request] = {}

    @property
    def busy(self) -> bool:
        return bool(self._owners)

    def add(self, request: Request) -> None:
        self._owners[request.sequence] = request
        self.scheduler.add(request.sequence)

    def remove(self, request: Request) -> None:
        """Frees a request's blocks. Does nothing if it has ended already."""
        if self._owners.pop(request.sequence, None):
            self.scheduler.remove(request.sequence)

    def update_params(self, params: Params) -> None:
        """Only between requests. What the old weights computed is no longer reused."""
        self.runner.set_params(adopt_params(self.runner.model, params))
        self.scheduler.pool.forget_idle()

    def step(self) -> list[Delta]:
        chunks = self.scheduler.schedule()
        tokens, logprobs = self.runner.run(chunks)
        self.scheduler.advance(chunks)
        sampled = [self._owners[chunk.sequence] for chunk in chunks if chunk.samples]
        deltas = list(map(Request.append, sampled, tokens, logprobs))
        for delta in deltas:
            if delta.finish_reason == "error":  # NaN may have spread to its earlier tokens
                self.scheduler.pool.forget(delta.request.sequence.blocks)
            if delta.finish_reason:
                self.remove(delta.request)
        return deltas
