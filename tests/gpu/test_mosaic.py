"""What only the Mosaic kernels do, on a card or in the interpreter, which raises on a race.

They also take the tests of tests/ops, which every backend shares.
"""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import generate
from jaxllm.batch import Batch
from jaxllm.models.families import build_model
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.ops.self_check.problem import AttentionProblem
from jaxllm.ops.self_check.recurrent import Chunk
from jaxllm.pallas_kernels.mosaic import matmul
from jaxllm.pallas_kernels.mosaic.launch import Target, plgpu
from jaxllm.pallas_kernels.mosaic.tuning import MatmulTiling
from tests import tiny
from tests.functional.rollouts import distance
from tests.gpu.dialects import MOSAIC, with_dialect
from tests.helpers import ON_CARD, chunk
from tests.ops import conformance, test_recurrent
from tests.ops.conformance import shape
from tests.ops.test_dense import ACTIVATIONS, normal
from tests.quantized_weights import quantized


@pytest.fixture(params=MOSAIC)
def backend(request):
    return with_dialect(request.param)


def assert_rounded(result, expected, live):
    """Rounding the result is the only error beyond float32's."""
    rounding = float(jnp.finfo(result.dtype).eps) / 2
    result = np.asarray(result, float)
    np.testing.assert_allclose(result[:live], expected[:live], rtol=rounding, atol=3e-5)
    assert np.isfinite(result).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("rows", "live"), [(1, 1), (24, 0), (300, 300), (520, 131)])
def test_projections_that_share_a_launch(backend, rows, live, dtype):
    x, sizes = normal(rows, 192, dtype=dtype), (8200 if ON_CARD else 264, 64, 8)
    weights = [(normal(size, 192) / 14).astype(dtype) for size in sizes]
    biases = [normal(sizes[0]), None, normal(8, dtype=dtype)]
    results = jax.jit(backend.linear)(x, weights, np.int32(live), biases)
    for result, weight, bias in zip(results, weights, biases, strict=True):
        expected = x.astype(float) @ weight.astype(float).T
        assert_rounded(result, expected + (0 if bias is None else bias.astype(float)), live)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_batch_invariance_takes_weights_of_any_shape(backend, dtype):
    x, weight = normal(19, 331, dtype=dtype), (normal(67, 331) / 18).astype(dtype)
    result = jax.jit(replace(backend, batch_invariant=True).logits)(x, weight, np.int32(18))
    assert_rounded(result, x.astype(float) @ weight.astype(float).T, 18)


@pytest.mark.parametrize("format", [None, "Q4_K"])
@pytest.mark.parametrize(("rows", "kind"), [(5, "silu"), (40, "relu"), (270, "gelu_tanh")])
def test_a_gate_is_applied_to_the_unrounded_sums(backend, rows, kind, format):
    x, biases = normal(rows, 1024, dtype="bfloat16"), list(normal(2, 136))
    weights = matrices = list((normal(2, 136, 1024) / 32).astype("bfloat16"))
    if format:
        both, matrices = quantized(format, 2, 136, 1024, dtype="bfloat16")
        weights, matrices = [both[0], both[1]], matrices.astype("float32").astype("bfloat16")
    gate, up = (
        x.astype(float) @ m.astype(float).T + b for m, b in zip(matrices, biases, strict=True)
    )
    gated = jax.jit(backend.gated_linear, static_argnums=4)
    result = np.asarray(gated(x, weights, np.int32(rows), biases, kind), float)
    # A card's own tanh and exp may be off by a part in a thousand, beside bfloat16's rounding.
    np.testing.assert_allclose(result, ACTIVATIONS[kind](gate) * up, rtol=2**-8 + 1e-3, atol=1e-4)


@pytest.mark.parametrize("live", [500, 130])
def test_a_cluster_shares_its_weights(live):
    gpu = with_dialect("mosaic").gpu
    if gpu.capability != 90:
        pytest.skip("only Hopper's kernel has clusters")
    x, weight = normal(520, 320, dtype="bfloat16"), (normal(520, 320) / 18).astype("bfloat16")
    static = {"target": Target(replace(gpu, cores=4), not ON_CARD), "dtype": jnp.dtype("float32")}
    tiling = MatmulTiling(128, 2, 2, 64, stages=3, cluster=2)
    (result,) = matmul.multiply(x, [weight], [None], live, tiling=tiling, **static)
    assert_rounded(result, x.astype(float) @ weight.astype(float).T, live)


def test_a_norm_adds_its_terms_and_rounds_once(backend):
    x, y, gain = normal(5, 700), normal(5, 700, dtype="bfloat16"), normal(700)
    result = backend.branch_norm(x * np.nan, [x, y], gain, None, 1e-5, np.int32(5), "bfloat16")
    total = x.astype(float) + y.astype(float)
    assert result.dtype == "bfloat16"
    assert_rounded(result, total / np.sqrt((total**2).mean(1, keepdims=True) + 1e-5) * gain, 5)


@pytest.mark.parametrize(("heads", "head_dim", "half"), [(20, 128, 64), (4, 80, 10)])
def test_rope_on_the_way_to_the_cache(backend, heads, head_dim, half):
    q, k, v = (normal(3, count, head_dim) for count in (heads, 2, 2))
    angles, slots, before = normal(3, half), np.int32([9, 20, 0]), normal(3, 8, 4, head_dim)
    inputs = (q, k, v[::-1]), (np.cos(angles), np.sin(angles)), slots, np.int32(2)
    queries, blocks = jax.jit(backend.rope_and_cache, static_argnums=1)(before, "float32", *inputs)

    def rotate(x):
        real, imaginary, rest = np.split(x.astype(float), [half, 2 * half], axis=-1)
        turned = (real + 1j * imaginary) * np.exp(1j * angles.astype(float))[:, None]
        return np.concatenate([turned.real, turned.imag, rest], axis=-1)

    expected = before.reshape(24, 2, 2, head_dim).copy()
    expected[slots[:2]] = np.stack([rotate(k), v[::-1]], axis=2)[:2]
    assert_rounded(queries, rotate(q), 2)
    assert_rounded(blocks.reshape(expected.shape), expected, 24)


def test_a_window_inside_a_half_written_block(backend):
    short = AttentionProblem(backend, shape(1, 1, 64, 16, "bfloat16", window=3), [40])
    assert short.error([(0, 39, 40)]) < 1e-5


@pytest.mark.parametrize(
    "shape",
    [
        shape(2, 1, 64, 16, "bfloat16", sinks=True),
        shape(2, 1, 512, 16, "bfloat16"),
        shape(5, 1, 576, 16, "bfloat16", latent_dim=512),
    ],
    ids=conformance.name,
)
def test_sinks_and_wide_heads_in_a_short_step(backend, shape):
    backend = replace(backend, kernels=backend.kernels._replace(cache="xla"))
    assert AttentionProblem(backend, shape, [70, 9]).error([(0, 69, 70), (1, 0, 9)]) < 1e-5


def test_the_scan_in_a_short_step(backend):
    case = test_recurrent.Scan(1, 19, 2, 40)
    chunks = [Chunk(4, 2, {2: 9, 4: 2}), Chunk(1, 0, {1: 10})]
    inputs = test_recurrent.arguments(case, chunks, test_recurrent.pool(case))
    (out, states), expected = jax.jit(backend.selective_scan)(*inputs), case.expected(*inputs)
    np.testing.assert_allclose(out, expected[0], atol=2e-5)
    np.testing.assert_allclose(states[1:], expected[1][1:], atol=2e-5)


def test_a_decode_is_split_into_no_more_parts_than_the_merge_reads(backend):
    backend = replace(backend, gpu=replace(backend.gpu, cores=80))
    backend = replace(backend, kernels=backend.kernels._replace(cache="xla"))
    problem = AttentionProblem(backend, shape(3, 1, 64, 32, "bfloat16"), [9000])
    assert problem.error([(0, 8999, 9000)]) < 1e-5


if not ON_CARD:

    def test_the_interpreter_would_notice_a_missing_barrier(monkeypatch):
        from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

        faulty = AttentionProblem(with_dialect("mosaic"), shape(1, 1, 64, 16, "bfloat16"), [63])
        monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
        monkeypatch.setattr(plgpu, "barrier_wait", lambda barrier: None)
        with pytest.raises(Exception, match=r"(?i)\brace\b|barrier"):
            faulty.attend([(0, 62, 63)])
        gpu_callbacks.reset_gpu_interpret_mode_state()
        jax._src.dispatch.runtime_tokens.clear()
        jax.clear_caches()


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_generate_lowers_for_a_card_with_this_jax(backend, quantization):
    """The interpreter does not see the inline instructions, and the compiler's jax may be older."""
    config = tiny.LLAMA_3_8B | {"num_hidden_layers": 1}
    model = build_model(config, replace(backend, platform="gpu")).clone(dtype="bfloat16")
    ids, lengths = (jax.ShapeDtypeStruct(shape, "int32") for shape in [(2, 256), (2,)])
    run = jax.jit(functools.partial(generate, model, max_tokens=2, stop_ids=()))
    traced = run.trace(choose_weight_specs(model, quantization), ids, lengths)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") > 10


WIDTH, CONTEXT = (1024, 700) if ON_CARD else (128, 134)
INVARIANT = tiny.BASE | {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "vocab_size": 304}
INVARIANT |= {"num_hidden_layers": 2 if ON_CARD else 1, "max_position_embeddings": 1024}
INVARIANT |= {"num_attention_heads": WIDTH // 64, "num_key_value_heads": WIDTH // 128}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 3}


@pytest.mark.slow_cases("*float32*", "*experts*", "*mma*")
@pytest.mark.parametrize("variant", ["bfloat16", "float32", "experts"])
def test_a_rows_bits_do_not_depend_on_its_batch(backend, variant):
    """A sequence's last tokens are a prefill's, among others, and then decodes of their own."""
    dtype, config = "float32" if variant == "float32" else "bfloat16", INVARIANT
    config = config | EXPERTS if variant == "experts" else config
    model = build_model(config, replace(backend, batch_invariant=True)).clone(dtype=dtype)
    rng, each = np.random.default_rng(0), -(-CONTEXT // 16)
    variables = {
        "params": jax.tree.map(
            lambda x: (rng.standard_normal(x.shape) / x.shape[-1] ** (0.5 * (x.ndim > 1))).astype(
                dtype
            ),
            model.param_shapes(),
        )
    }
    ids, own = rng.integers(300, size=CONTEXT).tolist(), range(1, each + 1)

    @jax.jit
    def step(variables, batch, cache):
        hidden, cache = model.apply(variables, batch, cache)
        return model.apply(variables, hidden, batch.num_tokens, method="logits"), cache

    def run(cache, tokens, *chunks):
        batch = Batch.from_chunks(chunks, block_size=16, tokens=tokens, seqs=2, max_blocks=each)
        logits, cache = step(variables, batch, cache)
        return np.asarray(logits), cache

    empty, other = model.new_cache(each + 2), chunk(ids[:5], 0, [each + 1])
    together, _ = run(empty, 3 * CONTEXT if ON_CARD else 144, other, chunk(ids, 0, own))
    alone, cache = run(empty, CONTEXT - 2, chunk(ids[:-2], 0, own))
    for position in (CONTEXT - 2, CONTEXT - 1):
        logits, cache = run(cache, 1, chunk([ids[position]], position, own))
        alone = np.concatenate([alone, logits])
    assert alone.std() > 0.1
    np.testing.assert_array_equal(alone, together[5 : 5 + CONTEXT])


def test_an_adapters_bits_do_not_depend_on_the_batch(backend):
    add = jax.jit(replace(backend, batch_invariant=True).add_lora)
    x, y, ids = normal(70, 192), normal(70, 72), np.arange(70, dtype=np.int32) % 3
    stacks = normal(3, 8, 192, dtype="bfloat16"), normal(3, 8, 72, dtype="bfloat16")
    together = add(x, y, *stacks, ids, np.int32(70))
    np.testing.assert_array_equal(
        add(x[4:5], y[4:5], *stacks, ids[4:5], np.int32(1)), together[4:5]
    )
    low = x[4].astype("bfloat16").astype(float) @ stacks[0][1].astype(float).T
    np.testing.assert_allclose(together[4], y[4] + low @ stacks[1][1].astype(float), atol=0.5)


def test_on_policy_scores_have_the_bits_of_generate(backend):
    model = build_model(INVARIANT, replace(backend, batch_invariant=True)).clone(dtype="bfloat16")
    params = jaxllm.init(INVARIANT, jax.random.key(0), dtype="bfloat16", backend="xla")[1]
    prompts = np.arange(10).reshape(2, 5), np.array([5, 3])
    out = jaxllm.generate(model, params, *prompts, max_tokens=3, stop_ids=())

    def total(params, on_policy):
        how = {"prompts": prompts, "on_policy": on_policy}
        scores = jaxllm.score(model, params, out.tokens, out.lengths, **how)
        return scores.sum(), scores

    gradient = jax.jit(jax.grad(total, has_aux=True), static_argnums=1)
    (ours, scores), (plain, _) = gradient(params, True), gradient(params, False)
    np.testing.assert_array_equal(scores, out.logprobs)
    assert distance(ours, plain) < 0.05
