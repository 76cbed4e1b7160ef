import contextlib
import threading
from types import SimpleNamespace

import openai
import pytest

from jaxllm import LLM, JaxllmError
from jaxllm.api.server import Server, bind
from tests.helpers import wait_until


@contextlib.contextmanager
def in_thread(llm):
    """The real server on a real socket, with its engine in reach of the test."""
    listener = bind("127.0.0.1", 0)
    server, failures = Server(llm._engine, "tiny", listener, keep_alive=120), []

    def run():
        try:
            server.serve_until_stopped()
        except JaxllmError as error:
            failures.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}/v1"
        client = openai.OpenAI(base_url=url, api_key="-", max_retries=0, timeout=60)
        yield SimpleNamespace(
            port=port, client=client, engine=llm._engine, thread=thread, failures=failures
        )
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="package")
def llm(checkpoint):
    return LLM(checkpoint, max_num_seqs=4, max_num_batched_tokens=16)


@pytest.fixture(scope="package")
def server(checkpoint):
    with in_thread(LLM(checkpoint, max_num_seqs=4, max_num_batched_tokens=16)) as running:
        yield running
