"""A rollout engine for Tunix's trainers. It needs the extra `tunix`."""

import functools
import importlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import NDArray
from tunix.models import hf_mapping
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxllm.checkpoint import matching, weights
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.checkpoint.tensors import FLOATS, Tensor
from jaxllm.engine.llm import LLM
from jaxllm.errors import ArgumentError, EngineError
from jaxllm.functional.loading import home_device, on_devices
from jaxllm.functional.sequences.scoring import score
from jaxllm.models.adapters import Adapter, Lora
from jaxllm.models.decoder import Params
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.request.params import SamplingParams
from jaxllm.request.results import CompletionOutput

POLICY = "policy"  # the engine's name for the actor's adapter
# The options of `load`, with their defaults. `score` needs them too, and the engine inherits them.
MODEL_OPTIONS = {"backend": "auto", "batch_invariant": False, "kv_cache_dtype": "auto"}


class Rollout(BaseRollout):  # type: ignore[misc]
    """Give `functools.partial(Rollout, checkpoint=...)` as a ClusterConfig's `rollout_engine`."""

    def __init__(
        self,
        *,
        checkpoint: str,
        rollout_actor: Any,
        tokenizer: Any,
        rollout_config: RolloutConfig,
        mesh: Any = None,
        lora_alpha: float | None = None,
        **options: Any,
    ) -> None:
        """`checkpoint` is the actor's folder or hub id. The weights come from the actor itself.

        An actor with LoRA needs the `lora_alpha` that qwix was given. `options` are those of `LLM`.
        """
        self._tokenizer, self._lora_alpha = tokenizer, lora_alpha
        self._temperature, self._seeds = rollout_config.temperature, _seeds(rollout_config.seed)
        self._manifest = _manifest(rollout_actor)
        base = _by_name(nnx.state(rollout_actor, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
        dtype = np.dtype(rollout_config.data_type or max(base.values(), key=np.size).dtype).name
        found = Checkpoint.open(str(checkpoint), dtype, options.pop("revision", None), None)
        own = {name: options.pop(name, usual) for name, usual in MODEL_OPTIONS.items()}
        self._model = on_devices(found.model, mesh=None, any_dtype=False, **own)
        self._quantization = options.pop("quantization", None)
        self._params = self._to_params(base)
        self._adapter = self._to_adapter(_by_name(nnx.state(rollout_actor, nnx.LoRAParam)))
        modules = {POLICY: self._adapter} if self._adapter else {}
        usual = {"logprobs_mode": "processed_logprobs", "lora_modules": modules}
        self._llm = LLM(self._model, self._params, found.tokenizer, **usual | options)

    def generate(
        self,
        prompts: list[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Any] | None = None,
        **_: Any,
    ) -> RolloutOutput:
        config = rollout_config
        for name in ("beam_size", "return_logits", "return_routed_experts"):
            if getattr(config, name):
                raise ArgumentError(f"rollout_config sets {name}, which this engine lacks")
        given = map(self._encode, prompts or ()) if prompt_token_ids is None else prompt_token_ids
        rows = [list(map(int, row)) for row in given]
        count = config.num_logprobs if config.return_logprobs and config.num_logprobs > 1 else 0
        settings = functools.partial(
            SamplingParams,
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            logprobs=count or None,
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            ignore_eos=True,
        )
        each = [settings(seed=self._seeds.getrandbits(63)) for _ in rows]
        results = self._llm.generate(rows, each, adapter=POLICY if self._adapter else None)
        outputs = [result.outputs[0] for result in results]
        if any(output.finish_reason == "error" for output in outputs):
            raise EngineError("the policy computed NaN or infinite logits")

        width = max(config.max_prompt_length, *map(len, rows))
        padded = [[self.pad_id()] * (width - len(row)) + row for row in rows]
        tops = [_likeliest(own, count) for own in outputs if count]
        logprobs = [np.array(output.token_logprobs, np.float32) for output in outputs]
        return RolloutOutput(
            text=[output.text for output in outputs],
            logits=None,
            tokens=[np.array(output.token_ids, np.int32) for output in outputs],
            left_padded_prompt_tokens=np.array(padded, np.int32),
            logprobs=logprobs if config.return_logprobs else None,
            prompt_lengths=np.array(list(map(len, rows)), np.int32),
            topk_token_ids=[ids for ids, _ in tops] or None,
            topk_logprobs=[values for _, values in tops] or None,
        )

    def get_per_token_logps(self, prompt_tokens: Any, completion_tokens: Any) -> Any:
        """At the rollouts' temperature, and on a batch-invariant backend, with their very bits."""
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        padding = (prompts != self.pad_id()).argmax(axis=1)
        ids = np.stack([np.roll(row, -count) for row, count in zip(prompts, padding, strict=True)])
        with jax.set_mesh(None):
            scores = score(
                self._model,
                self._params,
                completions,
                np.full(len(completions), completions.shape[1]),
                prompts=(ids, ids.shape[1] - padding),
                adapter=self._adapter or None,
                temperature=self._temperature,
                on_policy=self._model.backend.batch_invariant,
            )
        return jnp.asarray(np.asarray(scores))

    def update_params(self, params: Any, filter_types: tuple[Any, ...] | None = None) -> None:
        """Takes the actor's whole state, or only its LoRA factors."""
        given = _by_name(params)
        factors = {name: given.pop(name) for name in list(given) if "_lora_" in name}
        with jax.transfer_guard("allow"):  # Tunix forbids copies to the host while it syncs
            if given:
                self._params = self._to_params(given)
                self._llm.update_params(self._params)
            if factors:
                self._adapter = self._to_adapter(factors)
                self._llm.update_adapter(POLICY, self._adapter)

    def pad_id(self) -> int:
        return int(self._tokenizer.pad_id())

    def eos_id(self) -> int:
        return int(self._tokenizer.eos_id())

    def model(self) -> None:
        """There is no NNX module, from which Tunix sees that it must send each step's weights."""

    def _encode(self, prompt: str) -> Any:
        """As Tunix's own sampler does."""
        first = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(first + self._tokenizer.encode(prompt))

    def _to_params(self, state: Mapping[str, Any]) -> Params:
        """Goes by way of Hugging Face's names, which both sides know."""
        model, types = self._model, {dtype: name for name, dtype in FLOATS.items()}
        tensors = {
            name: _InMemory(Path(), name, x.shape, types[x.dtype.name], 0, x)
            for name, x in hf_mapping.to_hf_impl(self._manifest, state).items()
        }
        parameters = matching.match_parameters("the actor", tensors, model)
        place = functools.partial(jax.device_put, device=home_device(model))
        specs = choose_weight_specs(model, self._quantization)
        with jax.set_mesh(None):
            return weights.load_params(parameters, specs, model.weight_groups(), place)

    def _to_adapter(self, factors: Mapping[str, Any]) -> Adapter:
        if factors and self._lora_alpha is None:
            raise ArgumentError("the actor has LoRA, so Rollout needs the lora_alpha that it has")
        names, adapter = hf_mapping.lora_mapping_from_manifest(self._manifest)[0], {}
        for key in (key for key in factors if key.endswith("_lora_a")):
            a, b = (np.array(factors[key[:-1] + letter], np.float32) for letter in "ab")
            module, rank = key.rpartition(".")[0], len(b)
            # Tunix stacks some projections, such as Gemma's keys and values.
            parts = {module: b}
            if module not in names:
                parts = {f"{module}.{index}": b[:, index] for index in range(b.shape[1])}
            for part, up in parts.items():
                if "layers." not in names.get(part, ""):
                    raise ArgumentError(f"the actor has LoRA on {module}, which takes none here")
                own = names[part].removesuffix(".weight").partition("layers.")[2]
                lora = Lora(
                    a.reshape(-1, rank).T, up.reshape(rank, -1).T, (self._lora_alpha or 0) / rank
                )
                adapter[f"{self._model.PREFIXES[0]}layers.{own}"] = lora
        return adapter


@dataclass(frozen=True)
class _InMemory(Tensor):
    array: Any

    def read(self) -> Any:
        return np.array(self.array)  # a copy, since the trainer donates its arrays


def _manifest(actor: Any) -> Any:
    """Tunix's description of how the actor's weights turn into a checkpoint's tensors."""
    families = (own.__module__ for own in type(actor).__mro__)
    family = next((name for name in families if name.startswith("tunix.models.")), None)
    if family is None:
        raise ArgumentError(
            f"the actor is a {type(actor).__name__}; expected one of Tunix's models"
        )
    package = family.rpartition(".")[0]
    module = "params_safetensors" if "gemma" in package else "params"
    variant = [actor._hf_variant] if hasattr(actor, "_hf_variant") else []
    return importlib.import_module(f"{package}.{module}").build_to_hf_manifest(
        actor.config, *variant
    )


def _by_name(state: Any) -> dict[str, Any]:
    return {".".join(map(str, path)): own[...] for path, own in nnx.to_flat_state(state)}


def _seeds(seed: Any) -> random.Random:
    """`seed` is None, a number or a JAX key."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return random.Random(None if seed is None else np.asarray(seed).tobytes())


def _likeliest(output: CompletionOutput, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids and the logprobs of the likeliest tokens at each position."""
    ranked = [
        sorted((own.rank, token, own.logprob) for token, own in entries.items())[:count]
        for entries in output.logprobs or ()
    ]
    table = np.array(ranked).reshape(-1, count, 3)
    return table[..., 1].astype(np.int32), table[..., 2].astype(np.float32)
