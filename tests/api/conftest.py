import contextlib
import http.client
import json
import threading
from types import SimpleNamespace

import anthropic
import openai
import pytest

from jaxllm import LLM, JaxllmError
from jaxllm.api.options import ServerOptions
from jaxllm.api.server import Server, bind
from jaxllm.text import structured_output
from jaxllm.text.chat_encoder import ChatEncoder
from jaxllm.text.reply import PLAIN
from jaxllm.text.tokenizer import Tokenizer
from tests import tiny
from tests.helpers import reschedule, wait_until
from tests.text import templates
from tests.text.schemas import record, text

CITY = record(city=text())
WEATHER = {"name": "weather", "parameters": CITY}
TWO_CALLS = (
    "<think>\nTwo é.\n</think>\n\nWait.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'
)
CITIES = [{"city": "Oslo"}, {"city": "北京"}]
HISTORY = (
    '[assistant]Wait.<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call></s>'
    "[tool]cold</s>[tool]warm</s>[assistant]"
)


@contextlib.contextmanager
def in_thread(llm, tracer=None, **options):
    """The real server on a real socket, with its engine in reach of the test."""
    listener = bind("127.0.0.1", 0)
    server, failures = Server(llm._engine, "tiny", listener, ServerOptions(**options), tracer), []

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
        url, strict = f"http://127.0.0.1:{port}", {"_strict_response_validation": True}
        shared = {"api_key": "-", "max_retries": 0, "timeout": 60}
        yield SimpleNamespace(
            server=server,
            port=port,
            url=url,
            client=openai.OpenAI(base_url=f"{url}/v1", **shared, **strict),
            # The client's types for completions forbid the nulls that the protocol has: in
            # finish_reason before the last chunk, and in the logprobs of a prompt's first token.
            lenient=openai.OpenAI(base_url=f"{url}/v1", **shared),
            anthropic=anthropic.Anthropic(base_url=url, **shared, **strict),
            engine=llm._engine,
            thread=thread,
            failures=failures,
        )
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="package")
def _served(checkpoint):
    return LLM(checkpoint, max_num_seqs=16, max_num_batched_tokens=64)


@pytest.fixture(scope="module")
def server(_served):
    reschedule(_served, seqs=4, budget=16)
    with in_thread(_served) as running:
        yield running


@pytest.fixture
def script(server, monkeypatch, tmp_path):
    """Gives the model a template with tools and reasoning. Calling it dictates the next replies."""
    factory = server.engine.requests
    tiny.write_tokenizer(tmp_path, chat_template=templates.THINKING)
    template = Tokenizer(tmp_path).chat_template
    monkeypatch.setitem(vars(factory), "chats", ChatEncoder(factory.tokenizer, template))

    def dictate(text):
        matcher = factory.grammars.compile(PLAIN, structured_output.from_choice([text]))
        monkeypatch.setattr(type(factory), "_grammar_matcher", lambda *_: matcher)

    return dictate


@pytest.fixture
def prompts(server, monkeypatch):
    """The texts that the engine is given."""
    seen, submit = [], server.server._engine.submit

    def record(requests):
        seen.extend(server.engine.requests.tokenizer.decode_all(r.prompt) for r in requests)
        return submit(requests)

    monkeypatch.setattr(server.server._engine, "submit", record)
    return seen


def send(server, path, body=None, method="POST", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, data, headers or {})
    response = connection.getresponse()
    return response, response.read()
