"""`tensor_parallel_size` on virtual devices, against one device."""

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import LLM, JaxllmError, SamplingParams
from tests import families, tiny
from tests.helpers import padded
from tests.mesh.models import mesh_of, write_wide
from tests.models.test_families import GREEDY, assert_same_bits_under_load

PROMPTS = [tiny.TOKENS[:20], tiny.TOKENS[30:33], tiny.TOKENS[40:49]]
SCORED = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
KINDS = ["llama", "qwen3_moe", "lfm2", "flan-t5"]  # dense, experts, hybrid and encoder-decoder
slow = pytest.mark.slow


def small(folder, **options):
    return LLM(folder, max_num_seqs=1, max_num_batched_tokens=4, **options)


def assert_replies(results, expected, atol=2e-4):
    """`expected` is a Generation."""
    outputs = [result.outputs[0] for result in results]
    assert [output.token_ids for output in outputs] == expected.tokens.tolist()
    logprobs = [
        [e[t].logprob for t, e in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs
    ]
    np.testing.assert_allclose(logprobs, expected.logprobs, atol=atol)


def on_one_device(folder, prompts, adapter=None, **options):
    model, params, _ = jaxllm.load(folder, **options)
    lora = adapter and jaxllm.load_adapter(model, adapter)
    ids, lengths = padded(prompts)
    return jaxllm.generate(model, params, ids, lengths, max_tokens=12, stop_ids=(), adapter=lora)


@pytest.mark.slow_cases("*", but=["*-llama"])
@pytest.mark.parametrize("name", [*KINDS, "qwen3_next", "gemma4_text", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("size", [pytest.param(2, marks=slow), 4])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=slow)])
def test_replies_equal_those_of_one_device(tmp_path, name, size, backend):
    folder = write_wide(tmp_path, name)
    prompts = [prompt[:3] for prompt in PROMPTS] if "t5" in name else PROMPTS
    llm = small(folder, tensor_parallel_size=size, backend=backend)
    assert_replies(llm.generate(prompts, SCORED), on_one_device(folder, prompts, backend=backend))

    def share(arrays):
        own = sum(x.addressable_shards[0].data.nbytes for x in arrays)
        return own / sum(x.nbytes for x in arrays)

    runner = llm._engine.runner
    assert share(runner.state.cache.layers) == 1 / size
    if name not in ("gemma4_text", "deepseek_v3"):  # their narrow projections are on every device
        assert share(runner._weights) < 1.1 / size


@slow
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "lfm2_moe"])
def test_replies_with_whole_experts_on_each_device(tmp_path, name):
    folder = write_wide(tmp_path, name)
    llm = small(folder, tensor_parallel_size=4, enable_expert_parallel=True)
    assert_replies(llm.generate(PROMPTS, SCORED), on_one_device(folder, PROMPTS))


@slow
@pytest.mark.parametrize("name", KINDS[:3])
@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_quantized_weights_with_an_adapter(tmp_path, name, quantization):
    """On `xla`, which does not round activations. A device's heads are less than a block."""
    folder, options = write_wide(tmp_path / "model", name), {"quantization": quantization}
    model, _, _ = jaxllm.load(folder, backend="xla")
    adapter = jaxllm.new_adapter(model, jax.random.key(0), target_modules=".*")
    rng = np.random.RandomState(0)
    adapter = jax.tree.map(lambda x: np.float32(0.1 * rng.standard_normal(x.shape)), adapter)
    jaxllm.save(model, adapter, tmp_path / "adapter")
    expected = on_one_device(folder, PROMPTS, tmp_path / "adapter", backend="xla", **options)
    options |= {"tensor_parallel_size": 4, "lora_modules": {"own": tmp_path / "adapter"}}
    llm = small(folder, backend="xla", **options)
    assert_replies(llm.generate(PROMPTS, SCORED, adapter="own"), expected)


@slow
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_the_cpu_kernels_read_quantized_parts(tmp_path, name):
    """With whole blocks on each device, so that activations are rounded as they are on one."""
    folder = write_wide(tmp_path, name, head_dim=32)
    llm = small(folder, tensor_parallel_size=2, quantization="int8")
    expected = on_one_device(folder, PROMPTS[1:2], quantization="int8")
    assert_replies(llm.generate(PROMPTS[1:2], SCORED), expected, atol=0.02)


@slow
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_the_same_bits_through_prefix_hits_forks_and_swapping(tmp_path, name):
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "swap_space": 0.01}
    assert_same_bits_under_load(LLM(write_wide(tmp_path, name), tensor_parallel_size=4, **options))


def test_a_loaded_model_keeps_its_sharding_and_takes_new_weights(tmp_path):
    folder = families.write_checkpoint(tmp_path, "llama")
    model, params, _ = jaxllm.load(folder, mesh=mesh_of(data=2, model=2))
    zeros = jax.tree.map(np.zeros_like, params)
    llm = LLM(model, zeros, max_num_seqs=1, max_num_batched_tokens=1)
    assert llm._engine.runner.model.mesh.shape == {"model": 2}
    for given in (params, jaxllm.prepare(model, params)):
        llm.update_params(zeros)
        llm.update_params(given)
        reply = llm.generate(families.PROMPTS[2], GREEDY)[0].outputs[0]
        assert reply.token_ids == families.recorded("llama")["greedy"][2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4}, "is 4, .* 6 heads and 2 KV heads; sizes that work: 1, 2, 6$"),
        (
            {"tensor_parallel_size": 6},
            "needs 6 cpu devices, .* found 4; sizes that work: 1, 2; XLA",
        ),
        ({"tensor_parallel_size": 0}, "must be a positive integer"),
    ],
)
def test_a_size_that_cannot_work_is_refused(checkpoint, options, message):
    with pytest.raises(JaxllmError, match=message):
        LLM(checkpoint, **options)
