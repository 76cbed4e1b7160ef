"""Runs steps on the device. It owns the cache, and is the only code that donates it.

All programs are compiled ahead of time, so serving cannot compile. A step costs one transfer to
each of its two programs, and one back.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jaxllm import host
from jaxllm.engine.programs import Programs, Sizes, fit
from jaxllm.engine.step_inputs import forward_inputs, head_inputs, pack
from jaxllm.models.decoder import Decoder, Params
from jaxllm.progress import progress
from jaxllm.scheduler.sequence import Chunk

COMPILE_THREADS = 4  # each holds a whole program in memory


class Runner:
    def __init__(self, model: Decoder, params: Params, sizes: Sizes) -> None:
        self.sizes = sizes
        self.model = model
        self.set_params(params)
        self._programs = Programs(model, params, sizes)
        # The pool is allocated last, because XLA needs the GPU's memory to tune matrix products.
        self._compile()
        self.state = self._programs.new_state()
        for tokens in self.forwards:
            self._forward([], tokens)
        for rows in self.heads:
            self._sample([], rows)

    def set_params(self, params: Params) -> None:
        """They must be prepared, and like the ones that the programs were compiled for."""
        self._weights = jax.tree.leaves(params)
        self._head_params = {self.model.head_name: params[self.model.head_name]}

    def run(self, chunks: Sequence[Chunk]) -> tuple[list[int], list[float]]:
        """Computes a step. Returns a token and its logprob for each chunk that samples."""
        for chunk in chunks:
            if chunk.start and chunk.sequence.table_is_new:
                self._send_table(chunk)
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        self._forward(chunks, fit(self._programs.token_buckets, tokens))
        sampling = [chunk for chunk in chunks if chunk.samples]
        if not sampling:
            jax.block_until_ready(self.state.hidden)
            return [], []
        return self._sample(sampling, fit(self._programs.row_buckets, len(sampling)))

    def _send_table(self, chunk: Chunk) -> None:
        """Gives the device the blocks that a sequence starts with, which no step of its wrote."""
        row = np.zeros(1 + self.sizes.max_blocks, np.int32)
        row[: 1 + len(chunk.blocks)] = chunk.sequence.table_row, *chunk.blocks
        self.state = self.state._replace(tables=self._set_table(self.state.tables, row))

    def _forward(self, chunks: Sequence[Chunk], tokens: int) -> None:
        seqs = self._programs.seqs_for(tokens)
        inputs = pack(forward_inputs(chunks, self.sizes.block_size, tokens, seqs))
        self.state = self.forwards[tokens](self._weights, self.state, inputs)

    def _sample(self, chunks: Sequence[Chunk], rows: int) -> tuple[list[int], list[float]]:
        inputs = pack(head_inputs(chunks, rows))
        result = np.asarray(self.heads[rows](self._head_params, self.state.hidden, inputs))
        tokens, logprobs = result[:, : len(chunks)]
        return tokens.tolist(), logprobs.view(np.float32).tolist()

    def _compile(self) -> None:
        """Traces on this thread while others compile."""
        programs = self._programs
        wanted = [
            *map(programs.forward, programs.token_buckets),
            *map(programs.head, programs.row_buckets),
            programs.set_table(),
        ]
        threads = min(host.available_cores(), COMPILE_THREADS)
        pool, jobs = ThreadPoolExecutor(threads), list[Future[jax.stages.Compiled]]()
        try:
            for index in progress(range(len(wanted)), "Warming up"):
                ahead = wanted[len(jobs) : index + threads + 1]
                jobs += [pool.submit(program.lower().compile) for program in ahead]
                jobs[index].result()
        finally:
            pool.shutdown(cancel_futures=True)
        compiled = (job.result() for job in jobs)
        self.forwards = {tokens: next(compiled) for tokens in programs.token_buckets}
        self.heads = {rows: next(compiled) for rows in programs.row_buckets}
        self._set_table = next(compiled)
