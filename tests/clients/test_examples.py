"""Runs the examples of docs/server.md as they stand, against SmolLM2."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.clients.examples import run_example
from tests.helpers import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def url():
    with serving(MODEL, "--dtype", "float32") as (_, address, _):
        yield address.removesuffix("/v1")


@pytest.fixture
def run(url, tmp_path):
    return lambda heading, edit=str: run_example("server.md", heading, [url], tmp_path, edit)


def test_anthropic(run):
    assert "Paris" in run("Anthropic")


@pytest.mark.parametrize("api", ["", "use_responses_api=True,", "streaming=True,"])
def test_langchain(run, api):
    output = run("LangChain", lambda code: code.replace("temperature=0,", f"temperature=0, {api}"))
    person, calls = output.splitlines()
    assert re.fullmatch(r"Person\(name='Ada.*', age=36\)", person)
    assert re.match(r"\[\{'name': 'Person', 'args': \{'name': '.*', 'age': \d+\}", calls)


@pytest.mark.parametrize("api", ["Responses", "ChatCompletions"])
def test_the_agents_sdk(run, api):
    output = run("OpenAI Agents SDK", lambda code: code.replace("Responses", api))
    asked, answer = output.split("\n", 1)
    assert asked == "Asked about Paris"
    assert answer.strip()


def test_guidellm(run, tmp_path):
    run("guidellm")
    (benchmark,) = json.loads((tmp_path / "guidellm.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (
        16,
        0,
    )
    assert metrics["output_token_count"]["successful"]["mean"] == 32


def test_lm_eval_gets_the_log_likelihoods_of_its_transformers_backend(run, tmp_path):
    def locally(code):
        arguments = f"pretrained={MODEL},dtype=float32 --device cpu"
        code = re.sub(r"model=\S+", arguments, code).replace("local-completions", "hf")
        return code.replace("served", "local")

    def answers(folder):
        (samples,) = (tmp_path / folder).rglob("samples_*.jsonl")
        rows = map(json.loads, samples.read_text().splitlines())
        pairs = [pair for row in rows for pair in row["filtered_resps"]]
        return np.array([float(value) for value, _ in pairs]), [greedy for _, greedy in pairs]

    shutil.copytree(Path(__file__).with_name("task"), tmp_path / "task")
    run("lm-evaluation-harness")
    run("lm-evaluation-harness", locally)
    (served, served_greedy), (local, local_greedy) = answers("served"), answers("local")
    print(f"{len(served)} log-likelihoods differ by at most {np.abs(served - local).max():.1e}")
    assert len(served) == 48
    np.testing.assert_allclose(served, local, atol=1e-3, rtol=0)
    assert served_greedy == local_greedy
