"""Whole processes on a pretended Mac, with the jax and flax that jax-metal needs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import openai
import pytest

from jaxllm.ops.select import select_backend
from jaxllm.ops.self_check import check as self_check
from tests import families
from tests.fixtures import cases
from tests.helpers import JAXLLM, serving
from tests.metal.pretend import be_a_mac
from tests.ops.conformance import shape

SERVE = """
import sys, jaxllm
from tests import families
llm = jaxllm.LLM(sys.argv[1], backend=sys.argv[2], max_num_seqs=1, max_num_batched_tokens=4)
result = llm.generate(families.PROMPTS[2], jaxllm.SamplingParams(temperature=0, max_tokens=4))
print(llm._engine.runner.model.backend.name, result[0].outputs[0].token_ids)
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_smollm2_is_served_with_the_greedy_tokens_of_transformers(tmp_path, monkeypatch, dtype):
    assert (version("jax"), version("jaxlib"), version("flax")) == ("0.5.0", "0.5.0", "0.10.4")
    be_a_mac(tmp_path, monkeypatch)
    model, options = cases.MODELS[0], ["--max-num-seqs", 4, "--max-num-batched-tokens", 32]
    with serving(model, "--dtype", dtype, *options) as (_, url, log), ThreadPoolExecutor(4) as pool:
        assert "Backend: metal (jax-metal)" in log
        assert f"in {'float16' if dtype == 'auto' else dtype}." in log
        create = openai.OpenAI(base_url=url, api_key="none").chat.completions.create

        def reply(messages):
            settings = {"temperature": 0, "max_tokens": 24, "extra_body": {"ignore_eos": True}}
            return create(model=model, messages=messages, **settings).choices[0].message.content

        assert list(pool.map(reply, cases.CHATS[:4])) == cases.recorded(model)["reply_texts"][:4]


@pytest.mark.parametrize(
    ("fault", "plugin_version", "backend", "report"),
    [
        ("start", "0.1.1", "cpu", ""),
        ("start", "0.1.1", "auto", "its self-check crashed in JAX's start: Abort"),
        ("sample", "0.1.1", "auto", "NOT USING THE GPU. The backend metal (jax-metal) does not"),
        ("start", "0.1.0", "auto", 'run: pip install "jax-metal==0.1.1" "jax==0.5.0"'),
    ],
)
def test_a_plugin_that_would_crash_leaves_the_cpu_kernels_to_serve(
    tmp_path, monkeypatch, checkpoint, fault, plugin_version, backend, report
):
    be_a_mac(tmp_path, monkeypatch, plugin_version)
    monkeypatch.setenv("FAULT", fault)
    result = subprocess.run(
        [sys.executable, "-c", SERVE, checkpoint, backend], capture_output=True, text=True
    )
    assert report in result.stderr
    assert ("crashed in sample" in result.stderr) == (fault == "sample")
    assert result.stdout == f"cpu {families.recorded('llama')['greedy'][2][:4]}\n"


def test_doctor_names_the_operation_that_is_wrong(tmp_path, monkeypatch, checkpoint):
    be_a_mac(tmp_path, monkeypatch)
    monkeypatch.setenv("FAULT", "rotate")
    output = subprocess.check_output([JAXLLM, "doctor", checkpoint], text=True)
    for text in ("jax-metal 0.1.1", "jax-metal: fits", "cpu (", "apply_rope was off by"):
        assert text in output


def test_a_self_check_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(self_check, "PATIENCE", 0.01)
    fault = self_check.find_fault_apart(select_backend("metal"), [shape(1, 1, 8, 8, "float32")])
    assert fault == "its self-check was still in JAX's start after 0.01 seconds"
