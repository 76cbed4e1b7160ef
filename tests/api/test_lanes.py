"""One client's slow requests hold up only its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.api.conftest import in_thread, send


def test_a_client_cannot_take_every_thread_for_large_bodies(llm, monkeypatch):
    tokenizer, began, released = (
        llm._engine.requests.tokenizer,
        threading.Semaphore(0),
        threading.Event(),
    )
    real = tokenizer.encode

    def slow(text, **options):
        if text.startswith("slow"):
            began.release()
            assert released.wait(60)
        return real(text, **options)

    with in_thread(llm, api_key=("a", "b")) as server, ThreadPoolExecutor(8) as pool:
        monkeypatch.setattr(tokenizer, "encode", slow)

        def count(key, word):
            body = {"prompt": word * 10_000}
            return send(server, "/tokenize", body, headers={"x-api-key": key})[0].status

        held = [pool.submit(count, "a", "slow") for _ in range(8)]
        assert began.acquire(timeout=60)
        assert began.acquire(timeout=60)
        assert count("b", "fast") == 200
        assert not began.acquire(blocking=False)
        released.set()
        assert [future.result() for future in held] == [200] * 8
