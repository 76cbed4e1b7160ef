"""Tries a large grammar in a process of its own, which runs this file.

llguidance recurses along a grammar's references. A long chain of them overflows the stack, which
would end the server, and some grammars take it minutes, which no thread could be stopped in.
"""

import functools
import json
import subprocess
import sys
import threading
from typing import Any

import llguidance

SECONDS = 10
STACK_BYTES = 4 << 20  # half of what the server's threads have


@functools.lru_cache(32)  # an agent sends the same tools with every request
def run(task: str, text: str, size: int = 0, specials: tuple[Any, ...] = ()) -> dict[str, str]:
    """Gives a "result" or an "error". The task is to "convert" GBNF, or to "compile".

    The latter needs the vocabulary's size, and its special tokens as pairs of id and name.
    """
    command, job = [sys.executable, "-P", __file__], json.dumps([task, text, size, specials])
    try:
        done = subprocess.run(command, input=job, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"it takes over {SECONDS} s to compile"}
    if done.returncode or not done.stdout:
        return {"error": "it is too large, or its references run too deep"}
    return dict(json.loads(done.stdout))


def convert(source: str) -> dict[str, str]:
    try:
        return {"result": llguidance.grammar_from("grammar", source)}
    except ValueError as error:
        return {"error": str(error)}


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
    if task == "compile":  # its errors are left to the real compilation
        index = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes(size, dict(specials))))
        llguidance.LLMatcher(index, text, log_level=0).compute_bitmask()
    print(json.dumps(convert(text) if task == "convert" else {"result": ""}))


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_work, args=json.load(sys.stdin)).start()
