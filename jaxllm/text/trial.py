"""Tries a large grammar in a process of its own, which runs this file.

llguidance recurses along a grammar's references. A long chain of them overflows the stack, which
would end the server, and some grammars take it minutes, which no thread could be stopped in.
"""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from typing import Any

import llguidance

SECONDS = 10  # of CPU time
LONGEST_WAIT = 120  # seconds, as on a busy machine a slow trial gets only a little of the time
BRIEF_SECONDS, NICENESS = 0.5, 19  # a trial that takes longer gives way to the engine
STACK_BYTES = 4 << 20  # half of what the server's threads have


def convert(source: str) -> str:
    """From GBNF to Lark. Like the two below, it raises ValueError."""
    return llguidance.grammar_from("grammar", source)


def convert_apart(source: str) -> str:
    return _run("convert", source, 0, ())


def compile_apart(source: str, vocab_size: int, specials: tuple[tuple[int, str], ...]) -> None:
    """Only shows that it is safe to. Plain errors are left to the real compilation."""
    _run("compile", source, vocab_size, specials)


@functools.lru_cache(32)  # an agent sends the same tools with every request
def _run(*job: Any) -> str:
    command, data = [sys.executable, "-P", __file__], json.dumps(job)
    try:
        done = subprocess.run(
            command, input=data, capture_output=True, text=True, timeout=LONGEST_WAIT
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"it has not compiled in {LONGEST_WAIT} s") from None
    if done.returncode == -signal.SIGPROF:
        raise ValueError(f"it takes over {SECONDS} s to compile")
    if done.returncode or not done.stdout:
        raise ValueError("it is too large, or its references run too deep")
    result, error = json.loads(done.stdout)
    if error:
        raise ValueError(error)
    return str(result)


class _Bytes:
    """A vocabulary with the real one's special tokens, and otherwise only the bytes."""

    eos_token_id = bos_token_id = None

    def __init__(self, size: int, specials: dict[int, str]) -> None:
        self.special_token_ids, self._first = list(specials), size
        self.tokens = [specials.get(token, "").encode() for token in range(size)]
        self.tokens += [bytes([byte]) for byte in range(256)]

    def __call__(self, data: bytes) -> list[int]:
        return [self._first + byte for byte in data]


def _work(task: str, text: str, size: int, specials: list[Any]) -> None:
    if task == "compile":
        index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes(size, dict(specials))))
        llguidance.LLMatcher(index, text, log_level=0).compute_bitmask()
    try:
        print(json.dumps([convert(text) if task == "convert" else "", None]))
    except ValueError as error:
        print(json.dumps([None, str(error)]))


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # whose signal ends the process
    worker = threading.Thread(target=_work, args=json.load(sys.stdin))
    worker.start()
    worker.join(BRIEF_SECONDS)
    with contextlib.suppress(OSError):  # it has ended
        own = worker.native_id if sys.platform == "linux" else 0  # where each thread has a priority
        os.setpriority(os.PRIO_PROCESS, own or 0, NICENESS)
