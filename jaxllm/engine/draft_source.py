"""Finds, checks and loads what `--speculative-config` names: a draft model or an MTP head."""

from dataclasses import dataclass
from typing import Any, Self

from jaxllm.checkpoint import matching, weights
from jaxllm.checkpoint.opening import Checkpoint
from jaxllm.checkpoint.preparing import Preparer
from jaxllm.checkpoint.settings import Settings
from jaxllm.checkpoint.source import FolderSource, Source
from jaxllm.distributed.sharding import check_size
from jaxllm.errors import JaxllmError
from jaxllm.models.decoder import Decoder
from jaxllm.models.mtp import BORROWED, mtp_head
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.options import EngineOptions
from jaxllm.runner.draft_programs import Draft
from jaxllm.text.tokenizer import Tokenizer

SAMPLE = "The same text must give the same tokens: 1,234.5 \u00e9\u4e16\u754c\n\tdef f(x):"


@dataclass(frozen=True)
class DraftSource:
    """A draft whose config has been checked, and whose weights have not been read."""

    model: Decoder
    checkpoint: Checkpoint | None  # unless it is the model's own
    source: Source
    options: EngineOptions

    @classmethod
    def open(
        cls, model: Decoder, tokenizer: Tokenizer, options: EngineOptions, source: Source | None
    ) -> Self | None:
        """Returns None if drafts, if any, come from a sequence's own text.

        `source` has the model's files, unless the caller has loaded it.
        """
        config = options.speculative_config
        if config is None or config.method == "ngram":
            return None
        if model.config.pooling:
            raise JaxllmError(f"{model.config.pooling.kind} takes no --speculative-config")
        if config.model is None:
            if model.config.mtp_layer is None or model.gguf_files:
                raise JaxllmError(
                    "--speculative-config asks for an MTP head, and none is supported in this "
                    f"{'GGUF file' if model.gguf_files else 'model'}; name a draft model instead"
                )
            source = source or FolderSource("the model", model.origin())
            return cls(mtp_head(model), None, source, options)
        found = Checkpoint.open(config.model, model.dtype, config.revision, options.hf_token_path)
        c = found.model.config
        if c.marker is not None or model.config.marker is not None:
            raise JaxllmError("an encoder-decoder can neither have a draft model nor be one")
        if c.pooling:
            raise JaxllmError(f"the draft model {config.model} is {c.pooling.kind}")
        if _sample_ids(found.tokenizer) != _sample_ids(tokenizer):
            raise JaxllmError(
                f"the draft model {config.model} has another tokenizer than the model; choose a "
                "smaller model of the same family"
            )
        what = "for the draft model, --tensor-parallel-size"
        check_size(model.num_shards, c.divided_counts, c.kv_head_counts, what)
        return cls(found.model.clone(num_shards=model.num_shards), found, found.source, options)

    def plan(self, target: Decoder) -> Draft:
        """The draft on the backend and the devices of its `target`, with its weight specs."""
        names = "backend", "dtype", "mesh", "num_shards", "expert_parallel"
        model = self.model.clone(**{name: getattr(target, name) for name in names})
        config, policy = self.options.speculative_config, target.backend.policy
        asked: Any = config and config.quantization
        if self.checkpoint and self.checkpoint.has_own_formats:
            return Draft(model, self.checkpoint.weight_specs(model, asked))
        if not self.checkpoint and (scheme := Settings.read(self.source).scheme):
            parameters = matching.peek_parameters(self.source, scheme, model)
            specs = matching.stored_specs(self.source.name, parameters, model, asked)
        else:
            quantization = asked or self.options.quantization or policy.draft_quantization
            specs = choose_weight_specs(model, quantization)
        borrowed = () if self.checkpoint else BORROWED
        return Draft(model, {name: own for name, own in specs.items() if name not in borrowed})

    def load(self, planned: Draft) -> Draft:
        """Call it once the model's own weights have been downloaded."""
        model, specs = planned
        if self.checkpoint:
            parameters = self.checkpoint.parameters()
        else:
            source = FolderSource("the model, whose MTP head was asked for,", model.origin())
            parameters = matching.find_parameters(source, model)
        groups = [group for group in model.weight_groups() if group[0][0] in specs]
        placement = model.placement(specs) if model.mesh else None
        params = weights.load_params(parameters, specs, groups, Preparer(model), placement)
        return Draft(model, params)


def _sample_ids(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(SAMPLE, add_special_tokens=False)
