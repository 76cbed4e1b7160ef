"""The step loop: schedule, launch, and hand each result to its request."""

import logging
import time
from collections import deque
from collections.abc import Hashable, Iterable

from jaxllm.checkpoint.preparing import adopt_params
from jaxllm.engine.adapters import AdapterStore
from jaxllm.engine.masks import Masks
from jaxllm.engine.stats import Stats
from jaxllm.errors import EngineError, JaxllmError, RequestError, first_line
from jaxllm.models.decoder import Params
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.request.factory import RequestFactory
from jaxllm.request.output import Delta, Output
from jaxllm.request.request import Request
from jaxllm.runner.pending import PendingStep
from jaxllm.runner.runner import Runner
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence
from jaxllm.scheduler.step import Step

log = logging.getLogger(__name__)

NAN_MESSAGE = "the model computed NaN or infinite logits; check its weights, or try --dtype float32"
MAX_FAILURES = 8  # steps in a row, after which recovering is evidently of no use


class Engine:
    """One thread at a time drives it; any thread may use `requests` to make work for it."""

    def __init__(
        self,
        requests: RequestFactory,
        scheduler: Scheduler,
        runner: Runner,
        run_ahead: bool,
        weight_specs: Params | None = None,
        adapters: AdapterStore | None = None,
    ) -> None:
        """With `run_ahead`, each step is launched before the results of the last are read.

        `weight_specs` describe the runner's weights, if they are not all of the model's type.
        """
        self._weight_specs = weight_specs or choose_weight_specs(runner.model)
        self.requests = requests
        self.adapters = adapters
        self.scheduler = scheduler
        self.runner = runner
        self.run_ahead = run_ahead
        self.stats = Stats()
        self._outputs: dict[Sequence, Output] = {}  # those that have not ended
        self._masks = Masks()
        self._pending: deque[PendingStep] = deque()
        self._launching: Step | None = None
        self._failures = 0

    @property
    def busy(self) -> bool:
        return bool(self._pending or self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request, tenant: Hashable = None) -> None:
        """Queues a request that is new or paused. Those of one `tenant` have one fair share."""
        self._outputs |= {output.sequence: output for output in request.outputs}
        self._masks.add(request, tenant)
        self.scheduler.add(*(output.sequence for output in request.outputs), tenant=tenant)

    def pause(self, request: Request) -> None:
        """Frees a request's blocks, and gives it no step until it is added again."""
        for output in request.outputs:
            self.scheduler.remove(output.sequence)

    def abort(self, request: Request) -> None:
        """Does nothing if it has ended already."""
        if request.outputs:
            for output in request.outputs.copy():
                self.end(output)
            request.finish_reason = "error" if request.error else "abort"
            self._finish(request)

    def fork(self, parent: Output, child: Output) -> None:
        child.request.outputs.append(child)
        self._outputs[child.sequence] = child
        self.scheduler.fork(parent.sequence, child.sequence)

    def end(self, output: Output) -> None:
        output.request.outputs.remove(output)
        self._outputs.pop(output.sequence, None)
        self._masks.end(output)
        self.scheduler.remove(output.sequence)

    def restart(self, output: Output) -> None:
        self.scheduler.restart(output.sequence)

    def update_params(self, params: Params) -> None:
        """Only between requests. What the old weights computed is no longer reused."""
        self.runner.set_params(adopt_params(self.runner.model, self._weight_specs, params))
        self.scheduler.cache.clear_prefix_cache()

    def launch(self) -> None:
        """Gives the device all the steps that it can have now."""
        steps = self._pending
        if steps and steps[0].outputs is None:
            self._draw(steps[0])
        while not steps or (self.run_ahead and len(steps) < 2 and not steps[0].is_awaited):
            self._masks.hold(self.scheduler.running, steps)
            step = self._launching = self.scheduler.schedule()
            now = time.monotonic()
            for chunk in step.new_rows:
                request = self._outputs[chunk.sequence].request
                if not request.scheduled:
                    request.num_cached = chunk.start
                    self.stats.scheduled(request, now)
            self.runner.move_blocks(step)
            if step.chunks:
                steps.append(self.runner.launch(step))
                self._draw(steps[-1])
            self._launching = None
            if not step.chunks:
                return

    def wait(self) -> None:
        """Waits for the oldest pending step, so that `collect` will not block."""
        if self._pending:
            self._pending[0].wait()

    def collect(self) -> list[Delta]:
        """Ends the oldest pending step."""
        if not self._pending:
            self._masks.wait()
            return []
        pending, outputs, constrained = self._pending[0], self._outputs, self._masks.constrained
        failed, tokens, logprobs, tops, rejected, pooled = pending.read()
        self.scheduler.finish(pending.step, failed)
        deltas = self._fail_owners(failed, NAN_MESSAGE) if failed else []

        served, ended = [], []
        rows = zip(pending.sequences, pending.positions, tokens, logprobs, tops, strict=True)
        for row, (sequence, position, token, logprob, top_logprobs) in enumerate(rows):
            output = outputs.get(sequence)
            if output is None or row in rejected:  # it may have ended while this step ran
                continue
            request = output.request
            try:
                if logprob != logprob:
                    deltas += self._fail(request, EngineError(NAN_MESSAGE))
                elif position < output.plain_until and token not in request.stop_ids:  # most are
                    deltas.append(output.append_plain(position, token, logprob))
                    served.append(request)
                elif top_logprobs and position < len(request.prompt):
                    request.score(token, logprob, top_logprobs)
                else:
                    account = constrained.get(request)
                    start = time.thread_time() if account else 0
                    deltas += request.accept(self, output, position, token, logprob, top_logprobs)
                    if account:
                        self._masks.advanced(account, time.thread_time() - start)
                    if position < request.max_len:
                        served.append(request)
                    if not request.outputs:
                        ended.append(request)
            except RequestError as error:  # its grammar has led nowhere
                deltas += self._fail(request, error)
            except Exception as error:  # the cache is intact, so the others go on
                log.exception("A request failed")
                deltas += self._fail(
                    request, EngineError(f"the request failed: {first_line(error)}")
                )
        for sequence, vector in pooled:
            if output := outputs.get(sequence):
                output.request.pooled, output.request.latest = vector, time.monotonic()
                self.end(output)
                deltas += output.request.closing("stop")
                ended.append(output.request)
        self.scheduler.commit_drafts(pending.step)
        self.stats.step_tokens.add(pending.step.num_tokens)
        self.stats.generated(served, time.monotonic())
        for request in ended:
            self._finish(request)
        self._pending.popleft()
        self._failures = 0
        return deltas

    def recover(self, error: Exception) -> list[Delta]:
        """After an error in the three methods above: fails the requests that the device had.

        The others compute their tokens again, in a new cache. Raises if the engine cannot go on.
        """
        log.error("A step failed", exc_info=error)
        steps = [pending.step for pending in self._pending] + [self._launching or Step([])]
        lost = [chunk.sequence for step in steps for chunk in step.chunks]
        self._pending.clear()
        self._launching = None
        self._failures += 1
        self.stats.failed_steps += 1
        deltas = self._fail_owners(lost, f"a step failed: {first_line(error)}")
        self.scheduler.reset()
        try:
            if self._failures >= MAX_FAILURES:
                raise error
            self.runner.restart()
        except Exception as cause:
            raise EngineError(f"the engine has stopped: {first_line(cause)}") from cause
        return deltas

    def _finish(self, request: Request) -> None:
        request.adapter = None  # whose place in the stacks another may now take
        self.stats.finished(request)

    def _draw(self, pending: PendingStep) -> None:
        """A mask depends on the token before, so it may have to wait for the last step's results.

        Either way it is computed while the forward pass runs.
        """
        masks = {}
        if self._masks.constrained:
            constrained = {
                row: output
                for row, sequence in enumerate(pending.sequences)
                if (output := self._outputs.get(sequence))
                and output.constraint
                and pending.positions[row] >= len(output.request.prompt)
            }
            if constrained and pending is not self._pending[0]:
                return
            masks = self._masks.compute(constrained, pending.positions)
            pending.unmasked = constrained.keys() - masks.keys()
            for row in pending.unmasked:
                self.scheduler.restart(pending.sequences[row])
        self.runner.draw(pending, masks)

    def _fail_owners(self, sequences: Iterable[Sequence], message: str) -> list[Delta]:
        outputs = filter(None, map(self._outputs.get, sequences))  # lazily, as each takes siblings
        return [d for output in outputs for d in self._fail(output.request, EngineError(message))]

    def _fail(self, request: Request, error: JaxllmError) -> list[Delta]:
        request.error = error
        self.abort(request)
        return request.closing("error")
