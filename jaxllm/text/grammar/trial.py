"""Tries a large grammar in a child process, which runs this file.

llguidance recurses along a grammar's references. A long chain of them overflows the stack, which
would end the server. Some grammars also take minutes, and a thread cannot be stopped.
"""

import functools
import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import llguidance

SECONDS = 10  # of CPU time
BRIEF_SECONDS = 0.5  # nearly all trials take less; the others take turns
# While this process is busy, slow trials get this share of one core between them. A low priority
# would not do: two cores are often one core's two threads, and then the engine slows all the same.
SHARE, TURN_SECONDS = 0.03, 0.03
BUSY_CORES = 0.25  # this process counts as busy while it uses more
STACK_BYTES = 4 << 20  # half of what the server's threads have

_turn = threading.Lock()


def convert(source: str) -> str:
    """Converts GBNF to Lark. Like the two functions below, it raises ValueError."""
    return llguidance.grammar_from("grammar", source)


def convert_apart(source: str) -> str:
    return _run("convert", source, 0, ())


def compile_apart(source: str, vocab_size: int, specials: tuple[tuple[int, str], ...]) -> None:
    """Checks that compiling is safe. Ordinary errors are left to the real compilation."""
    _run("compile", source, vocab_size, specials)


@functools.lru_cache(32)  # an agent sends the same tools with every request
def _run(*job: Any) -> str:
    with tempfile.TemporaryFile("w+") as question, tempfile.TemporaryFile("w+") as answer:
        question.write(json.dumps(job))
        question.seek(0)
        # The child has its own process group, so that the system ends it if it is paused when this
        # process dies.
        child = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=question,
            stdout=answer,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            _wait_in_turns(child)
        finally:
            child.kill()
            child.wait()
        answer.seek(0)
        written = answer.read()
    if child.returncode == -signal.SIGPROF:
        raise ValueError(f"it takes over {SECONDS} s to compile")
    if child.returncode or not written:
        raise ValueError("it is too large, or its references run too deep")
    result, error = json.loads(written)
    if error:
        raise ValueError(error)
    return str(result)


def _wait_in_turns(child: subprocess.Popen[bytes]) -> None:
    if _runs_to_its_end(child, BRIEF_SECONDS):
        return
    while True:
        with _turn:
            start, used = time.monotonic(), time.process_time()
            if _runs_to_its_end(child, TURN_SECONDS):
                return
            if time.process_time() - used > BUSY_CORES * (time.monotonic() - start):
                time.sleep(TURN_SECONDS / SHARE - TURN_SECONDS)
        time.sleep(0.001)  # so that another trial gets the lock


def _runs_to_its_end(child: subprocess.Popen[bytes], seconds: float) -> bool:
    """Lets the child run for that long, and leaves it paused if it has not finished."""
    child.send_signal(signal.SIGCONT)
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGSTOP)
    return child.returncode is not None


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
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # this timer's signal ends the process
    threading.Thread(target=_work, args=json.load(sys.stdin)).start()
