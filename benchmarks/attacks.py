"""The clients of `hostile.py` that misbehave. Each runs until it is cancelled.

They speak HTTP by hand, and parse nothing that they can skip, since they share the server's cores.
"""

import asyncio
import contextlib
import json
import socket
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
WORDY = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}


def post(path: str, body: dict[str, Any]) -> bytes:
    data = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


def constrained(**wanted: Any) -> bytes:
    return post(COMPLETIONS, ENDLESS | {"structured_outputs": wanted, "min_tokens": 4000})


# These requests are sent repeatedly. They give the model little or nothing to compute.
REPEATED = {
    "an ambiguous grammar": constrained(grammar='start: e\ne: e "+" e | e "*" e | /[0-9]/'),
    "a grammar whose masks take a second": constrained(grammar="start: e\ne: e e e | e e | /./"),
    "a grammar that takes over 10 s to compile": constrained(grammar="\n" * 400_000),
    "a regex of a billion letters": constrained(regex="((a{1000}){1000}){1000}"),
    "/tokenize of 4 MB of digits": post("/tokenize", {"prompt": "1234567890" * 400_000}),
    "15 MB of token ids": post(COMPLETIONS, {"prompt": [1000] * 3_000_000}),
    "6 MB of empty arrays": post(COMPLETIONS, {"prompt": [[]] * 2_000_000}),
    "a prompt of 300 kB": post(COMPLETIONS, {"prompt": "word " * 60_000}),
}
MANY_LOGPROBS = post(CHAT, WORDY | {"n": 128, "max_tokens": 500, "ignore_eos": True})
EVERY_ROW = post(COMPLETIONS, ENDLESS | {"prompt": ["a", "b"], "n": 128, "max_tokens": 500})
ONE_STREAM = post(COMPLETIONS, ENDLESS | {"max_tokens": 500})
NEVER_READ = [
    post(CHAT, WORDY | {"n": 48, "max_tokens": 150, "ignore_eos": True, "stream": True}),
    post("/tokenize", {"prompt": "1234567890" * 200_000}),
]
NEVER_FINISHED = [b"", ONE_STREAM[:40], ONE_STREAM[:-5]] * 30 + [
    REPEATED["15 MB of token ids"][:200_000]
] * 4


class Attacker:
    def __init__(self, address: tuple[str, int]) -> None:
        self._address = address
        self.answers = Counter[tuple[str, str]]()  # by the request's name and its status
        self.num_unanswered = 0

    async def ask(self, name: str, request: bytes) -> None:
        """Reads the whole reply."""
        status = ""
        self.num_unanswered += 1
        try:
            async with self.connected(request) as reader:
                status = (await reader.readline())[9:12].decode() or "no answer"
                self.num_unanswered -= 1
                self.answers[name, status] += 1
                while await reader.read(1 << 20):
                    await asyncio.sleep(0.25)
        except OSError:
            self.answers[name, "reset"] += 1
        finally:
            self.num_unanswered -= not status

    async def repeat(self, name: str) -> None:
        while True:
            await self.ask(name, REPEATED[name])
            await asyncio.sleep(0.1)

    @contextlib.asynccontextmanager
    async def connected(self, request: bytes) -> AsyncIterator[asyncio.StreamReader]:
        reader, writer = await asyncio.open_connection(*self._address)
        try:
            writer.write(request)
            yield reader
        finally:
            writer.transport.abort()

    def abandon(self, request: bytes) -> socket.socket:
        """Sends this, and then neither sends nor reads."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(self._address)
        client.sendall(request)
        return client
