"""Sends a workload to a server, and notes when each token arrives."""

import time
from functools import partial
from typing import Any

import aiohttp
import msgspec

from jaxllm.cli.bench.measurement import Measurement, Trace
from jaxllm.cli.bench.workload import Workload
from jaxllm.errors import JaxllmError, first_line

_FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError)


async def measure(
    base_url: str, workload: Workload, model: str | None = None, api_key: str | None = None
) -> Measurement:
    url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        # Some servers close a connection after a stream without saying so.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
    ) as session:
        try:
            measurement = Measurement(model or await _first_model(session, url), workload)
            # One short request, not timed, finds a wrong address or model before the others do.
            await _complete(session, url, measurement.model, workload.prompts()[0][:-9:-1], 2)
        except _FAILURES as error:
            raise JaxllmError(f"cannot use the server at {url}: {first_line(error)}") from None
        await measurement.perform(partial(_complete, session, url, measurement.model), _FAILURES)
    return measurement


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    async with session.get(f"{url}/models") as response:
        await _check(response)
        return str((await response.json())["data"][0]["id"])


async def _complete(
    session: aiohttp.ClientSession, url: str, model: str, prompt: list[int], max_tokens: int
) -> Trace:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    times: list[float] = []
    usage: dict[str, Any] = {}
    finished = False
    start = time.perf_counter()
    async with session.post(f"{url}/completions", json=body) as response:
        await _check(response)
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            now, chunk = time.perf_counter(), msgspec.json.decode(line[5:])
            if chunk.get("error"):
                raise ValueError(f"the stream failed: {chunk['error']}")
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                finished = choice.get("finish_reason") is not None
                # A last chunk with no text may carry only the finish reason, and is then no token.
                if choice.get("text") or not finished or not times:
                    times.append(now - start)
    if not finished:
        raise ValueError("the stream ended without a finish_reason")
    return Trace(
        times, usage.get("prompt_tokens", len(prompt)), usage.get("completion_tokens", len(times))
    )


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(f"status {response.status}: {(await response.text())[:300]}")
