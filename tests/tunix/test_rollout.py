"""Tunix's own GRPO trainer, on its own models, with our rollout engine."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import transformers
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3 import params_safetensors as gemma3_params
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

import jaxllm
from jaxllm import JaxllmError
from jaxllm.tunix import Rollout
from tests import tiny

# Tunix's Llama has this rope_theta, whatever its config says.
FIELDS = tiny.BASE | {"head_dim": 16, "rope_theta": 1_000_000, "initializer_range": 0.1}
SIZES = {"num_layers": 2, "embed_dim": 72, "hidden_dim": 100}
SIZES |= {"num_heads": 6, "head_dim": 16, "num_kv_heads": 2}
USUAL = SIZES | {"vocab_size": 300, "rope_theta": 1_000_000, "norm_eps": 1e-5}
GEMMA = {"model_type": "gemma3_text", "query_pre_attn_scalar": 16, "rms_norm_eps": 1e-6}
FAMILIES = {
    "llama": ({}, llama3_params, llama3.ModelConfig(**USUAL)),
    "qwen3": ({"model_type": "qwen3"}, qwen3_params, qwen3.ModelConfig(**USUAL)),
    "gemma3": (
        GEMMA | {"tie_word_embeddings": True},
        gemma3_params,
        dataclasses.replace(
            gemma3.ModelConfig.gemma3_270m(), **SIZES, num_embed=300, param_dtype=jnp.float32
        ),
    ),
}
ROLLOUTS = RolloutConfig(
    max_tokens_to_generate=8, max_prompt_length=12, return_logprobs=True, seed=0
)
SMALL = {"max_num_seqs": 16, "max_num_batched_tokens": 32}
PAD = 2  # Tunix masks it wherever it is, so it is not the first token of the prompts
PROMPTS = ["The cat", "A dog ran"]


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((1, 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def make_actor(folder, checkpoint, family, mesh, lora):
    fields, loader, config = FAMILIES[family]
    jaxllm.save(*jaxllm.init(FIELDS | fields, jax.random.key(0), tokenizer=checkpoint), folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.eos_token_id, tokenizer.pad_token_id = 1, PAD
    with mesh:
        actor = loader.create_model_from_safe_tensors(str(folder), config, mesh, jnp.float32)
        if lora:
            provider = qwix.LoraProvider(module_path=".*(_proj|_einsum)", rank=4, alpha=6)
            actor = qwix.apply_lora_to_model(
                actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0)
            )
    return actor, tokenizer


def assert_samples_from(actor, rollout, mesh):
    """Tunix's own forward pass is the reference."""
    out = rollout.generate(PROMPTS, dataclasses.replace(ROLLOUTS, num_logprobs=3))
    tokens = np.stack([np.pad(row, (0, 8 - len(row)), constant_values=PAD) for row in out.tokens])
    rows = jnp.asarray(out.left_padded_prompt_tokens), jnp.asarray(tokens)
    with mesh:
        expected = common.compute_per_token_logps(*nnx.split(actor), *rows, PAD, 1, temperature=0.9)
        scores = rollout.get_per_token_logps(*rows)
    for logprobs, theirs, ours, top in zip(
        out.logprobs, expected, scores, out.topk_logprobs, strict=True
    ):
        np.testing.assert_allclose(logprobs, theirs[: len(logprobs)], atol=1e-3)
        np.testing.assert_array_equal(logprobs, ours[: len(logprobs)])
        assert top.shape == (len(logprobs), 3)
        assert (top[:, 0] >= logprobs).all()


@pytest.mark.parametrize("lora", [False, True])
def test_grpo_raises_the_reward(tmp_path, checkpoint, mesh, lora):
    actor, tokenizer = make_actor(tmp_path, checkpoint, "llama", mesh, lora)
    engine = functools.partial(Rollout, checkpoint=tmp_path, lora_alpha=6, **SMALL)
    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(3e-2 if lora else 3e-3), eval_every_n_steps=100, max_steps=20
    )
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=engine,
        training_config=training,
        rollout_config=ROLLOUTS,
    )
    cluster, rewards = (
        rl_cluster.RLCluster(actor=actor, tokenizer=tokenizer, cluster_config=config),
        [],
    )

    def letters(prompts, completions, **_):
        rewards.append([sum("a" <= own <= "z" for own in text) for text in completions])
        return rewards[-1]

    learner = GRPOLearner(cluster, GRPOConfig(num_generations=8, beta=0.0), letters)
    with mesh:
        learner.train([{"prompts": np.array(PROMPTS)} for _ in range(20)])
    print("mean rewards:", np.mean(rewards, axis=1).round(1))
    assert cluster.global_steps == 20
    assert np.mean(rewards[-4:]) > np.mean(rewards[:4]) + 1
    assert_samples_from(cluster.actor_trainer.model, cluster.rollout, mesh)


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_other_families_and_their_adapters_arrive_whole(tmp_path, checkpoint, mesh, family):
    actor, tokenizer = make_actor(tmp_path, checkpoint, family, mesh, lora=True)
    given = {"checkpoint": tmp_path, "rollout_actor": actor, "rollout_config": ROLLOUTS}
    given |= {"tokenizer": TokenizerAdapter(tokenizer), **SMALL}
    with pytest.raises(JaxllmError, match="needs the lora_alpha"):
        Rollout(**given)
    rollout, rng = Rollout(**given, lora_alpha=6), np.random.default_rng(0)
    state = nnx.state(actor, nnx.Param)
    state = jax.tree.map(lambda x: x + 0.05 * rng.standard_normal(x.shape, "f4"), state)
    nnx.update(actor, state)
    rollout.update_params(state)
    assert_samples_from(actor, rollout, mesh)
    with pytest.raises(JaxllmError, match="rollout_config sets beam_size"):
        rollout.generate(PROMPTS, dataclasses.replace(ROLLOUTS, beam_size=2))
