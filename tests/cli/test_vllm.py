"""Command lines that were written for vLLM."""

import json
import logging
import os
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from cyclopts import CycloptsError

from jaxllm import LLM, JaxllmError, SamplingParams, cli
from tests import tiny


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    others = {name: value for name, value in os.environ.items() if "VLLM_" not in name}
    monkeypatch.setattr(os, "environ", others)


def parse(line, command="serve"):
    """The model, and all the options by their names."""
    words = cli.own_words([command, *shlex.split(line)])
    _, bound, _ = cli.app.parse_args(words, print_error=False, exit_on_error=False)
    bound.apply_defaults()
    found = dict(bound.arguments)
    for group in found.keys() - {"model", "seed"}:
        found = asdict(found[group]) | found
    return found


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m -tp 4 -ep", {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        ("--trust-remote-code m --tensor_parallel_size=2", {"tensor_parallel_size": 2}),
        ("m --tensor-parallel 2 -dp 3 -pp 2", {"tensor_parallel_size": 12}),
        ("m --max-model-len 32k", {"max_model_len": 32_000}),
        ("m --max-model-len 1.5K", {"max_model_len": 1536}),
        ("m --max-model-len -1 --seed -1", {"max_model_len": None, "seed": -1}),
        ("m --dtype half --kv-cache-dtype fp8", {"dtype": "float16", "kv_cache_dtype": "fp8_e4m3"}),
        ("m -q awq -O3 -cc.mode=3 --cuda-graph-sizes 1 2", {"quantization": None}),
        ("m --port 1 --port 2", {"port": 2}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --enable-log-requests --disable-log-stats", {"log_requests": True}),
        ("m --served-model-name a b", {"served_model_name": ("a", "b")}),
        ("--served-model-name a m", {"served_model_name": ("a",)}),
        ("m --api-key a_b --api-key=-c=d", {"api_key": ("a_b", "-c=d")}),
        ("m --allowed-origins '[\"*\"]'", {"allowed_origins": ("*",)}),
        ("m --tool-call-parser lfm2", {"tool_call_parser": "pythonic"}),
        ("m --reasoning-parser minimax_m2", {"reasoning_parser": "auto"}),
        ("m --rope-theta 5", {"hf_overrides": '{"rope_theta": 5.0}'}),
        ("m --hf-overrides.a.b_c=True", {"hf_overrides": '{"a": {"b_c": true}}'}),
        ("""m --lora-modules '{"name": "a", "path": "b"}' c=d""", {"lora_modules": ("a=b", "c=d")}),
        ("""m -sc '{"method": "eagle3", "model": "d"}'""", {"speculative_config": None}),
    ],
)
def test_spellings(line, expected):
    found = parse(line)
    assert {name: found[name] for name in ("model", *expected)} == {"model": "m", **expected}


def test_dotted_keys_join_the_json_before_them():
    found = parse(
        """m --speculative-config '{"method": "qwen3_next_mtp", "moe_backend": "triton"}' """
        "--speculative-config.num_speculative_tokens 2 --limit-mm-per-prompt.image 3"
    )
    drafts = found["speculative_config"]
    assert (drafts["method"], drafts["num_speculative_tokens"]) == ("mtp", 2)
    assert found["limit_mm_per_prompt"]["image"] == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--middleware a.b", "--middleware is not supported: jaxllm runs no code"),
        ("--logits_processors a:b", "--logits-processors is not supported"),
        ("--load-format dummy", "--load-format 'dummy' is not supported"),
        ("--allow-credentials", "--allow-credentials is not supported"),
        ("--tokenizer other", "--tokenizer is not supported"),
        ("--headless", "--headless is not supported on --node-rank 0"),
        ("--kv-transfer-config.kv_role kv_producer", "servers share no KV cache"),
        ("--never-heard-of", "no option '--never-heard-of'"),
        ("--tool-call-parser my_own", "my_own"),
        ("--api-key", "--api-key must be"),
        ("--api-key '' --port 1", "--api-key must be"),
        ("--host ''", "--host is empty"),
        ("--port", "--port needs a value"),
        ("-dp x", "--data-parallel-size is 'x'"),
        ("--hf-overrides {", "--hf-overrides is not valid JSON"),
        ("--ssl-keyfile k", "need --ssl-certfile"),
    ],
)
def test_what_would_change_results_or_security_is_refused_by_name(line, message):
    with pytest.raises((JaxllmError, CycloptsError), match=message):
        parse(f"m {line}")


def test_what_only_tunes_vllm_gets_one_line_and_no_value_is_logged(caplog):
    os.environ["VLLM_USE_V1"] = "1"
    with caplog.at_level(logging.INFO, "jaxllm"):
        parse("m --enforce-eager --moe-backend triton --hf-token sesame --download-dir /models")
    (line,) = caplog.messages
    assert line.endswith("no effect here: VLLM_USE_V1, --enforce-eager, --moe-backend")
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_CACHE"]) == ("sesame", "/models")


def test_variables():
    assert not parse("m --enable-lora")["allow_runtime_lora_updating"]
    os.environ |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "7"}
    assert not parse("m")["allow_runtime_lora_updating"]
    found = parse("m --enable-lora")
    assert (found["allow_runtime_lora_updating"], found["timeout_keep_alive"]) == (True, 7)
    os.environ["VLLM_USE_MODELSCOPE"] = "true"
    with pytest.raises(JaxllmError, match="VLLM_USE_MODELSCOPE"):
        parse("owner/name")


def test_a_config_file_gives_way_to_the_command_line(tmp_path):
    file = tmp_path / "config.yaml"
    lines = "model: m", "port: 1", "max_num_seqs: 7", "served-model-name: [1.10, b]", "seed:"
    lines += "no-enable-prefix-caching: true", "async-scheduling: false", "hf-overrides: {a: 1}"
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    found = parse(f"--config {file} --port 2 --async-scheduling")
    assert (found["model"], found["port"], found["max_num_seqs"]) == ("m", 2, 7)
    assert (found["enable_prefix_caching"], found["async_scheduling"]) == (False, True)
    assert (found["served_model_name"], found["hf_overrides"]) == (("1.10", "b"), '{"a": 1}')
    assert parse(f"other --config {file}")["model"] == "other"
    for text, message in [
        ("api-key:", "--api-key must be"),
        ("api_key: []", "--api-key must be"),
        ("middleware: a.b", "--middleware is not supported"),
        ("a: [", "not valid YAML at line 1"),
        ("- a", "must hold options by name"),
    ]:
        file.write_text(text)
        with pytest.raises(JaxllmError, match=message):
            parse(f"m --config {file}")


def test_run_batch_takes_them_too():
    found = parse("-i a -o b --model m --trust-remote-code -tp 2", "run-batch")
    assert (found["model"], found["output_file"].name, found["tensor_parallel_size"]) == (
        "m",
        "b",
        2,
    )


def test_the_kubernetes_examples_arguments_parse():
    deploy = Path(__file__).parents[2] / "deploy"
    entry = json.loads((deploy / "Dockerfile").read_text().partition("ENTRYPOINT")[2])
    pod = next(yaml.safe_load_all((deploy / "kubernetes.yaml").read_text()))["spec"]["template"]
    found = parse(shlex.join(entry[2:] + pod["spec"]["containers"][0]["args"]))
    grace = pod["spec"]["terminationGracePeriodSeconds"]
    assert found["shutdown_delay"] + found["shutdown_timeout"] < grace


def test_overrides_defaults_and_the_seed_take_effect(tmp_path):
    folder = tiny.write_checkpoint(tmp_path)
    template = tmp_path / "own.jinja"
    template.write_text("{{ word }}{% for m in messages %}{{ m.content }}{% endfor %}")
    llm = LLM(
        folder,
        max_num_seqs=1,
        max_num_batched_tokens=4,
        seed=3,
        chat_template=template,
        hf_overrides={"max_position_embeddings": 40},
        override_generation_config={"max_new_tokens": 3, "temperature": 5},
        default_chat_template_kwargs={"word": "x"},
    )
    chat, params = [{"role": "user", "content": "a"}], SamplingParams(max_tokens=None)
    first, second = (llm.chat(chat, params)[0] for _ in "12")
    (own,) = llm.chat(chat, params, chat_template_kwargs={"word": "y"})
    decode = llm._engine.requests.tokenizer.decode_all
    assert [decode(result.prompt_token_ids) for result in (first, own)] == ["xa", "ya"]
    assert len(first.outputs[0].token_ids) == 3
    assert first.outputs != second.outputs
    llm._engine.requests.seeds.seed(3)
    assert llm.chat(chat, params)[0].outputs == first.outputs
    with pytest.raises(JaxllmError, match="context length is 40"):
        llm.generate([[5] * 50])
