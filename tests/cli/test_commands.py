import gzip
import importlib.util
import json
import logging
import signal
import socket
import subprocess
from unicodedata import category

import openai
import pytest

from jaxllm import JaxllmError, SamplingParams, cli
from tests import adapters, tiny
from tests.fixtures import cases
from tests.helpers import JAXLLM, serving

SMALL = ["--max-num-batched-tokens", 16]


def run(*arguments, typed=None):
    command = [JAXLLM, *map(str, arguments)]
    return subprocess.run(command, input=typed, capture_output=True, text=True)


@pytest.fixture
def run_here(monkeypatch, capfd):
    """Runs a command that fails in this process, which has imported JAX already."""
    logger = logging.getLogger("jaxllm")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)

    def run_here(*arguments):
        monkeypatch.setattr("sys.argv", ["jaxllm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return subprocess.CompletedProcess(arguments, stop.value.code, *capfd.readouterr())

    yield run_here
    logger.setLevel(level)


def assert_one_line(result, message):
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("jaxllm: error: ")
    assert message in line


@pytest.fixture(scope="module")
def url(checkpoint):
    with serving(checkpoint, "--served-model-name", "tiny", *SMALL) as (_, address, _):
        yield address


def test_verify_is_in_float32_whatever_else_is_given_and_names_its_extra(monkeypatch):
    command, arguments, _ = cli.app.parse_args(["verify", "model", "--backend", "xla"])
    assert arguments.kwargs["options"].dtype == "float32"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(JaxllmError, match=r"jaxllm\[verify\]"):
        command("model")


def test_chat_remembers_its_turns_until_it_is_cleared(checkpoint, llm):
    def reply(*texts):
        messages = cases.turns("S", *texts, first="system")
        return llm.chat(messages, SamplingParams(temperature=0, max_tokens=30))[0].outputs[0].text

    flags = ["--system-prompt", "S", "--temperature", 0, "--max-tokens", 30, *SMALL]
    result = run("chat", checkpoint, *flags, typed="a\\\nb\n\nc\n/clear\nc\n/exit\nd\n")
    replies = [reply("a\nb"), reply("a\nb", reply("a\nb"), "c"), reply("c"), ""]
    printable = [char for char in "\n".join(replies) if category(char) != "Cc" or char in "\t\n"]
    assert len(printable) < len("\n".join(replies)), "this model writes control characters"
    assert (result.returncode, result.stdout) == (0, "".join(printable))


@pytest.mark.slow
def test_chat_uses_its_adapter(tmp_path, checkpoint):
    modules = f"own={adapters.write_adapter(tmp_path, 'all-linear')}"
    flags = ["--temperature", 0, "--max-tokens", 30, *SMALL, "--lora-modules", modules]
    result = run("chat", checkpoint, *flags, typed="a\n")
    plain = run("chat", checkpoint, *flags[:-2], typed="a\n")
    assert (result.returncode, plain.returncode) == (0, 0)
    assert result.stdout != plain.stdout
    assert_one_line(run("chat", checkpoint, *flags, "other=x"), "takes one adapter")


@pytest.mark.slow
def test_a_draft_model_is_named_in_json_or_with_dots(checkpoint):
    flags = ["chat", checkpoint, "--temperature", 0, "--max-tokens", 30, *SMALL]
    config = {"model": str(checkpoint), "num_speculative_tokens": 2}
    dotted = [f"--speculative-config.{key}={value}" for key, value in config.items()]
    plain = run(*flags, typed="a\n")
    for own in ["--speculative-config", json.dumps(config)], dotted:
        result = run(*flags, *own, typed="a\n")
        assert (result.returncode, result.stdout) == (0, plain.stdout)
        assert "the draft has" in result.stderr
    assert_one_line(run(*flags, "--speculative-config", '{"method": "eagle"}'), "eagle")


def test_bench_measures_a_server(url, tmp_path):
    shape = ["--input-len", 20, "--output-len", 9, "--num-prompts", 6, "--vocab-size", 300]
    result = run("bench", "serve", "--base-url", url, *shape, "--output-json", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("Output tokens", "TTFT", "TPOT", "ITL", "p99"))
    summary = json.loads((tmp_path / "out").read_text())
    counts = [summary[key] for key in ("completed", "failed", "input_tokens", "output_tokens")]
    assert (summary["model"], counts) == ("tiny", [6, 0, 120, 54])


@pytest.mark.slow
def test_bench_traces_an_engine_of_its_own(checkpoint, tmp_path):
    shape = ["--input-len", 20, "--output-len", 9, "--num-prompts", 3, "--vocab-size", 300]
    command = "bench", "throughput", checkpoint, *shape, *SMALL, "--output-json", tmp_path / "out"
    result = run(*command, "--profile", tmp_path / "trace")
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "out").read_text())["output_tokens"] == 27
    (trace,) = (tmp_path / "trace" / "plugins" / "profile").glob("*/*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert "jit_forward" in {event.get("args", {}).get("hlo_module") for event in events}
    assert_one_line(run(*command, "--profile", tmp_path / "out"), "is not a writable folder")


def test_bench_reports_refused_requests(url):
    result = run("bench", "serve", "--base-url", url, "--num-prompts", 2, "--vocab-size", 300)
    assert_one_line(result, "2 of the requests failed; the first: status 400")


def test_bench_reports_a_server_that_is_not_there():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run("bench", "serve", "--base-url", f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert_one_line(result, "cannot use the server")


def test_a_port_in_use_gets_one_line(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(run("serve", checkpoint, "--port", port), f"port {port} on 127.0.0.1 is")


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "mamba"}, [], "'mamba'"),
        ({"hidden_size": 6 * 2**18, "intermediate_size": 2**22}, [], "GB is available"),
        ({"intermediate_size": 64}, [], "has shape"),
        ({}, ["--host", "127.0.0..1"], "is not an address"),
        ({}, ["--dtype", "int3"], "int3"),
        ({}, ["--max-model-len", "0"], "--max-model-len is 0"),
        ({}, ["--max-num-queued-reqs", "0"], "--max-num-queued-reqs is 0"),
    ],
)
@pytest.mark.filterwarnings("ignore:Cyclopts application invoked without tokens")
def test_a_bad_start_gets_one_line(tmp_path, run_here, config, flags, message):
    tiny.write_checkpoint(tmp_path, tiny.BASE | config, tiny.weights(tiny.BASE))
    assert_one_line(run_here("serve", tmp_path, "--port", 0, *flags), message)


@pytest.mark.slow_cases("*SIGINT")
@pytest.mark.parametrize("signals", [["SIGINT"], ["SIGTERM"], ["SIGTERM", "SIGINT"]], ids="+".join)
def test_a_signal_ends_running_requests_with_an_error_and_no_traceback(checkpoint, signals):
    """Only one SIGTERM alone waits for the time allowed, so the others are allowed for ever."""
    allowed = 1 if signals == ["SIGTERM"] else 10_000
    with serving(checkpoint, *SMALL, "--shutdown-timeout", allowed) as (process, url, _):
        stream = openai.OpenAI(base_url=url, api_key="-").completions.create(
            model=str(checkpoint), prompt=["a"] * 1000, n=4, max_tokens=500, stream=True
        )
        next(stream)
        for name in signals:
            process.send_signal(signal.Signals[name])
            while name == "SIGTERM" and "Running requests have" not in process.stderr.readline():
                assert process.poll() is None
        with pytest.raises(openai.APIError, match="the server is shutting down"):
            list(stream)
        lines = process.communicate(timeout=60)[1].strip().splitlines()
        assert all(line.startswith("Tokens/s") for line in lines)
