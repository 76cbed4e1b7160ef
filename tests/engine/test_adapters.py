"""Several adapters and the plain model in one engine, and in one server."""

import json

import jax
import numpy as np
import openai
import pytest
from scipy.special import log_softmax

import jaxllm
from jaxllm import LLM, JaxllmError, SamplingParams
from jaxllm.api.catalog import Catalog
from jaxllm.cli import app
from jaxllm.models.adapters import stack_shapes
from jaxllm.models.families import build_model
from jaxllm.ops.xla import XlaBackend
from jaxllm.options import EngineOptions
from jaxllm.runner.memory import plan_memory
from tests import adapters, families, tiny
from tests.api.conftest import in_thread, send
from tests.engine.test_llm import tokens_of
from tests.helpers import assert_empty, reschedule
from tests.models.test_families import GREEDY, every_family, expected_logits

NAMES = [*adapters.OF_LLAMA, None]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16}


def greedy_tokens(name, family="llama"):
    return (adapters.recorded(name) if name else families.recorded(family))["greedy"]


def start(folder, family, names, **options):
    modules = {name: adapters.write_adapter(folder / name, name) for name in names}
    return LLM(families.write_checkpoint(folder / "base", family), lora_modules=modules, **options)


def assert_pefts_tokens(llm, names, family):
    prompts = [prompt for prompt in families.PROMPTS for _ in names]
    expected = [greedy_tokens(name, family)[index] for index in range(3) for name in names]
    assert tokens_of(llm.generate(prompts, GREEDY, adapter=names * 3)) == expected


@pytest.fixture(scope="module")
def _adapted(tmp_path_factory):
    return start(tmp_path_factory.mktemp("lora"), "llama", NAMES[:-1], swap_space=0.01, **SMALL)


@pytest.fixture
def llm(_adapted):
    reschedule(_adapted)
    return _adapted


def test_a_mixed_batch_gives_pefts_tokens_and_logprobs_and_compiles_nothing(llm):
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    assert_pefts_tokens(llm, NAMES, "llama")
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=20)
    results = llm.generate([tiny.TOKENS] * len(NAMES), scoring, adapter=NAMES)
    assert not events
    for name, result in zip(NAMES, results, strict=True):
        logits = adapters.logits(name) if name else expected_logits("llama")[1::3]
        for place, row in zip(adapters.positions("llama"), log_softmax(logits, 1), strict=True):
            own = result.prompt_logprobs[place + 1]
            np.testing.assert_allclose([x.logprob for x in own.values()], row[[*own]], atol=2e-4)


def test_the_prefix_cache_keeps_adapters_apart(llm):
    for cached in (0, 128):
        for name in NAMES:
            (result,) = llm.generate(families.PROMPTS[1], GREEDY, adapter=name)
            assert result.num_cached_tokens == cached
            assert result.outputs[0].token_ids == greedy_tokens(name)[1]


def test_samples_and_beams_keep_their_adapter_and_their_bits_under_load(llm):
    shared = {"max_tokens": 20, "ignore_eos": True, "seed": 1}
    kinds = [{"n": 3, "temperature": 0}, {"n": 2, "logprobs": 1}, {"n": 3, "use_beam_search": True}]
    work = [(SamplingParams(**shared, **kind), name) for kind in kinds for name in NAMES[-3:]]
    reschedule(llm, caching=False)
    alone = [llm.generate(families.PROMPTS[0], p, adapter=name)[0].outputs for p, name in work]
    for outputs, name in zip(alone, NAMES[-3:], strict=False):
        assert [output.token_ids for output in outputs] == [greedy_tokens(name)[0][:20]] * 3
    params, names = zip(*work, strict=True)
    for options in ({"blocks": 8}, {"blocks": 8, "swap": 40}):
        scheduler = reschedule(llm, **options)
        results = llm.generate([families.PROMPTS[0]] * len(work), params, adapter=names)
        assert [result.outputs for result in results] == alone
        assert scheduler.num_swap_outs if "swap" in options else scheduler.num_preemptions
        assert_empty(scheduler)


@pytest.mark.parametrize("name", every_family([]))
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_every_family_gives_pefts_tokens(tmp_path, name, backend):
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 140 if "t5" in name else 16}
    assert_pefts_tokens(start(tmp_path, name, [name], backend=backend, **sizes), [name, None], name)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_over_quantized_weights_the_engine_equals_generate(tmp_path, quantization):
    """Which `score` holds against the dequantized weights, up to the kernels' rounded inputs."""
    base, prompt = families.write_checkpoint(tmp_path / "base", "llama"), families.PROMPTS[0]
    model, params, _ = jaxllm.load(base, quantization=quantization)
    folder = adapters.write_adapter(tmp_path / "own", "llama")
    llm = LLM(
        model, params, lora_modules=[f"own={folder}"], max_num_seqs=2, max_num_batched_tokens=4
    )
    adapted, plain = llm.generate([prompt] * 2, GREEDY, adapter=["own", None])
    adapter = jaxllm.load_adapter(model, folder)
    out = jaxllm.generate(
        model, params, [prompt], [50], adapter=adapter, max_tokens=24, stop_ids=()
    )
    assert adapted.outputs[0].token_ids == out.tokens[0].tolist() != plain.outputs[0].token_ids
    scores = jaxllm.score(model, params, out.sequences, out.sequence_lengths, adapter=adapter)
    assert abs(scores[:, 50:] - out.logprobs).mean() < 0.1


def test_the_server_lists_adapters_and_every_route_takes_one(llm):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
    settings = SamplingParams(max_tokens=6, temperature=0)
    texts = [llm.chat(chat["messages"], settings, adapter=n)[0].outputs[0].text for n in NAMES]
    assert len(set(texts)) == len(texts)
    with in_thread(llm) as server:
        client = server.client
        parents = {model.id: model.parent for model in client.models.list()}
        assert parents == {"tiny": None} | dict.fromkeys(NAMES[:-1], "tiny")
        assert client.models.retrieve("patterns").id == "patterns"
        assert [model.id for model in server.anthropic.models.list()] == [*parents]
        for name, text in zip([*NAMES[:-1], "tiny"], texts, strict=True):
            asked, greedy = {"model": name, "temperature": 0}, {"temperature": 0}
            chunks = list(client.chat.completions.create(**asked, **chat, stream=True))
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
            response = client.responses.create(**asked, input="Hi", max_output_tokens=6)
            message = server.anthropic.messages.create(model=name, **chat, extra_body=greedy)
            assert response.output_text == message.content[0].text == text
            assert {chunks[0].model, response.model, message.model} == {name}
        body = {"model": "llama", "prompt": families.PROMPTS[0], "max_tokens": 24}
        body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        reply = json.loads(send(server, "/v1/completions", body)[1])
        assert reply["model"] == "llama"
        assert reply["choices"][0]["token_ids"] == greedy_tokens("llama")[0]
        assert send(server, "/tokenize", {"model": "llama", "prompt": "Hi"})[0].status == 200
        with pytest.raises(openai.NotFoundError, match="'tiny' or 'attention'"):
            client.chat.completions.create(model="other", **chat)


def test_wrong_names_are_explained(llm):
    with pytest.raises(JaxllmError, match="no adapter 'other'; lora_modules has 'attention'"):
        llm.generate("Hi", adapter="other")
    with pytest.raises(JaxllmError, match="1 prompts came with 2 adapters"):
        llm.generate("Hi", adapter=NAMES[:2])
    with pytest.raises(JaxllmError, match="the model's own"):
        Catalog(["attention"], NAMES)
    for modules, message in [
        ("a/folder", "must be NAME=PATH"),
        (["=b"], "must be NAME=PATH"),
        (["a=b", "a=c"], "'a' twice"),
        ({"a=b": "c"}, "cannot contain ="),
    ]:
        with pytest.raises(JaxllmError, match=message):
            EngineOptions(lora_modules=modules)


def test_the_flag_takes_several_adapters_and_may_be_repeated():
    line = "serve m --lora-modules a=./x b=org/y=2 --port 1 --lora-modules c=z"
    options = app.parse_args(line)[1].arguments["options"]
    assert options.adapters == {"a": "./x", "b": "org/y=2", "c": "z"}


def test_adapters_take_their_memory_from_the_cache():
    model = build_model(tiny.LLAMA_3_8B, XlaBackend()).clone(dtype="bfloat16")
    adapter = jax.eval_shape(
        lambda: jaxllm.new_adapter(model, jax.random.key(0), rank=64, target_modules=["o_proj"])
    )
    shapes, options = stack_shapes(model, [adapter] * 32), EngineOptions(num_blocks=3000)
    usable = 24 * 10**9
    assert plan_memory(model, options, usable).num_blocks == (3000,)
    with pytest.raises(JaxllmError, match="there is room for"):
        plan_memory(model, options, usable, adapters=shapes)
    with pytest.raises(JaxllmError, match=r"with 2\.15 GB of adapters"):
        plan_memory(model, options, 18 * 10**9, adapters=shapes)
