"""`jaxllm verify`."""

import heapq
import importlib.util
import json
import logging
import math
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from jaxllm.cli.arguments import ModelName
from jaxllm.errors import JaxllmError
from jaxllm.files import read_text
from jaxllm.options import EngineOptions

if TYPE_CHECKING:
    from jaxllm.checkpoint.opening import Checkpoint

log = logging.getLogger(__name__)

NEW_TOKENS, PROMPT_TOKENS = 24, 48
# The largest mean error of a logprob that passes. Only float32 must also give the same tokens.
# Beside quantized weights, a backend may round activations to 8 bits.
EXACT, ROUNDED, QUANTIZED = 1e-3, 5e-2, 0.15


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(EngineOptions):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "float32"
    """The type that jaxllm keeps the weights in. auto is the checkpoint's own."""


def verify(
    model: ModelName,
    /,
    *,
    text: Path | None = None,
    tokens: int = 1024,
    options: Annotated[VerifyOptions, Parameter(name="*")] = VerifyOptions(),
) -> None:
    """Compare a model's greedy tokens and logprobs on this machine with transformers' in float32.

    For a GGUF file, transformers is given the values that the gguf library reads from it. For
    another quantized checkpoint, it is given those that jaxllm reads.

    Parameters
    ----------
    text
        A file with the text to score. By default, an essay from Python's library.
    tokens
        How many of its tokens to use, at most.
    """
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise JaxllmError('verify needs transformers and torch: pip install "jaxllm[verify]"')
    import jax

    from jaxllm import LLM, SamplingParams
    from jaxllm.cache.layout import cache_dtype
    from jaxllm.checkpoint.opening import Checkpoint
    from jaxllm.checkpoint.preparing import is_quantized, map_weights
    from jaxllm.models.weight_specs import describe_weight_specs

    found = Checkpoint.open(model, options.dtype, options.revision, options.hf_token_path)
    if pooling := found.model.config.pooling:
        raise JaxllmError(f"verify needs a model that generates text, and this is {pooling.kind}")
    found.parameters()
    forms = found.weight_specs(found.model, options.quantization)
    held, quantized = (
        describe_weight_specs(forms),
        any(jax.tree.leaves(map_weights(is_quantized, forms))),
    )
    config, marker = found.model.config, found.model.config.marker
    context = options.max_model_len or min(tokens + NEW_TOKENS + 1, config.context_length)
    most = min(tokens, context - NEW_TOKENS - 1)
    ids = found.tokenizer.encode(read_text(text) if text else heapq.__about__)[: max(most, 0)]
    if len(ids) < 4:
        raise JaxllmError(f"the text has {len(ids)} tokens to use; verify needs at least 4")
    prompt, encoded = ids[:PROMPT_TOKENS], 0 if marker is None else len(ids) // 2
    if marker is not None:
        ids[encoded] = marker
    job = {"prompt": prompt, "count": NEW_TOKENS, "ids": ids, "encoded": encoded}
    expected = _reference(found, job)

    options = replace(options, generation_config="vllm", language_model_only=True)
    llm = LLM(model, **asdict(replace(options, max_model_len=context)))
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    drawn, scored = llm.generate(
        [prompt, ids], [greedy, SamplingParams(max_tokens=0, prompt_logprobs=0)]
    )
    entries = zip(ids, scored.prompt_logprobs or (), strict=False)
    logprobs = [entry[token].logprob for token, entry in entries if entry]
    errors = [abs(a - b) for a, b in zip(logprobs, expected["logprobs"], strict=False)]
    made = drawn.outputs[0].token_ids
    equal = sum(made[: i + 1] == expected["tokens"][: i + 1] for i in range(NEW_TOKENS))
    mean = sum(errors) / len(errors) if errors else float("nan")

    used = llm._engine.runner.model
    print("| Family | Checkpoint | Backend | Type | Greedy tokens | Logprob error: mean, largest |")
    print("|---|---|---|---|---|---|")
    print(
        f"| `{expected['model_type']}` | {model} | {used.backend.describe()} | {held} | "
        f"{equal} of {NEW_TOKENS} | {mean:.1e}, {max(errors, default=mean):.1e} "
        f"over {len(errors):,} tokens |"
    )
    exact = held == cache_dtype(options.kv_cache_dtype, used.dtype) == "float32"
    limit = EXACT if exact else QUANTIZED if quantized else ROUNDED
    # What these formats lose depends on the model, and is only reported.
    if options.quantization in ("fp8", "int4"):
        limit = math.inf
    if not mean <= limit:
        raise JaxllmError(f"the logprobs differ from transformers' by more than {limit} on average")
    if exact and equal < NEW_TOKENS:
        raise JaxllmError(f"the greedy output differs from transformers' at token {equal + 1}")


def _reference(found: "Checkpoint", job: dict[str, Any]) -> dict[str, Any]:
    """Runs transformers in a child process, so that the two models never share the memory."""
    from jaxllm.cli.verify.plain import plain_folder

    log.info("Running transformers")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job.json")
        plain = plain_folder(found, Path(folder, "model"))
        file.write_text(json.dumps(job | {"folder": str(plain)}))
        command = [sys.executable, "-P", str(Path(__file__).with_name("reference.py")), str(file)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            if done.returncode < 0:
                reason = "it was killed, perhaps for lack of memory"
            raise JaxllmError(f"transformers could not run the model: {reason}")
        results: dict[str, Any] = json.loads(file.read_text())
    return results
