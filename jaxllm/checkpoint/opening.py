"""Opens a hub id, a folder or a GGUF file as a model and its tokenizer, and chooses a backend."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxllm.cache.layout import cache_dtype
from jaxllm.checkpoint import matching
from jaxllm.checkpoint.quantized.scheme import Scheme
from jaxllm.checkpoint.sentence_transformers import read_pooling
from jaxllm.checkpoint.settings import DTYPES, Settings
from jaxllm.checkpoint.source import Source, find_gguf, open_source
from jaxllm.checkpoint.tensors import may_store
from jaxllm.checkpoint.tokenizer import ArrayTokenizer
from jaxllm.checkpoint.vision import read_vision
from jaxllm.models.decoder import BLOCK_SIZE, Decoder, Params
from jaxllm.models.families import build_model
from jaxllm.models.weight_specs import Quantization, choose_weight_specs
from jaxllm.ops.backend import AttentionShape
from jaxllm.ops.select import select_backend, select_with_dtype
from jaxllm.ops.xla import XlaBackend
from jaxllm.text.tokenizer import FILES
from jaxllm.text.wordpiece import WORDPIECES

if TYPE_CHECKING:
    from jaxllm.checkpoint.gguf.source import GgufSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint without its weights' values, so that cheap checks come before those are read."""

    source: Source
    model: Decoder  # on the `xla` backend, until its shapes have chosen one
    tokenizer: ArrayTokenizer
    own_dtype: bool  # whether the type is the checkpoint's, since none was asked for
    gguf: "GgufSource | None"  # the source, if it is one
    scheme: Scheme | None  # if it has quantized safetensors

    @classmethod
    def open(
        cls,
        name: str,
        dtype: str,
        revision: str | None,
        token_path: Path | None,
        chat_template: Path | None = None,
        *,
        check_head: bool = True,
        images: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """With `check_head`, a tied model's weights are downloaded if they may hold a head.

        Any vision tower is left out, unless `images` has changes to its processor, or is empty.
        `overrides` change config.json.
        """
        gguf = None
        if place := find_gguf(name, revision, token_path):
            from jaxllm.checkpoint.gguf.source import GgufSource  # its library is slow to import

            gguf = GgufSource.open(name, *place)
        source = gguf or open_source(name, revision, token_path)
        settings = Settings.read(source, overrides)
        model = build_model(settings.config, XlaBackend())
        model = model.with_config(pooling=read_pooling(source, model.config.pooling))
        if images is not None:
            model = model.with_config(vision=read_vision(source, model, images))
        for file in FILES:
            source.fetch(file)
        if not source.fetch(FILES[0]):
            source.fetch(WORDPIECES)
        tokenizer = ArrayTokenizer(source.folder, chat_template, model.config.vision)
        eos_ids = sorted(i for i in {*settings.eos_ids, tokenizer.eos_id} if i is not None)
        if "adapter_config.json" in source.listing("."):
            log.warning(
                "%s holds a model and an adapter. transformers would apply the adapter; here it "
                "is applied only where you ask for it, with --lora-modules or load_adapter",
                name,
            )
        if gguf:
            model = model.clone(gguf_files=gguf.files)
        if check_head and model.config.tie_word_embeddings and not model.config.pooling:
            if gguf:
                model = matching.untie_own_head(gguf.tensors, model)
            elif may_store(source, r"lm_head\.[^.]+$"):
                model = matching.untie_own_head(matching.find_tensors(source), model)
        own_dtype = dtype == "auto"
        if own_dtype and gguf:
            dtype = gguf.dtype(model)
        elif own_dtype and settings.dtype:
            dtype = settings.dtype
        elif own_dtype and settings.scheme:
            dtype = matching.stored_dtype(matching.peek_parameters(source, settings.scheme, model))
        elif own_dtype:
            dtype = matching.stored_dtype(matching.find_parameters(source, model))
        model = model.clone(dtype=dtype, eos_ids=tuple(eos_ids), folder=source.folder.absolute())
        return cls(source, model, tokenizer, own_dtype, gguf, settings.scheme)

    def parameters(self) -> matching.Parameters:
        """Downloads the weights, and checks their shapes."""
        if self.gguf:
            return self.gguf.parameters(self.model)
        return matching.find_parameters(self.source, self.model)

    def weight_specs(self, model: Decoder, quantization: Quantization | None) -> Params:
        """Chooses the weights' specs, for the type that `model` got with its backend."""
        kept = {*DTYPES} if self.gguf and self.own_dtype else set()
        if model.dtype != self.model.dtype:  # the device lacks the checkpoint's type
            kept.discard(self.model.dtype)
        if self.gguf:
            parameters = self.gguf.parameters(model)
        elif self.scheme:
            parameters = matching.peek_parameters(self.source, self.scheme, model)
        else:
            return choose_weight_specs(model, quantization)
        return matching.stored_specs(self.source.name, parameters, model, quantization, kept)

    @property
    def has_own_formats(self) -> bool:
        return bool(self.gguf or self.scheme)


def with_backend(
    model: Decoder,
    name: str,
    any_dtype: bool,
    block_size: int = BLOCK_SIZE,
    batch_invariant: bool = False,
    draft: Decoder | None = None,
) -> Decoder:
    """Returns the model on the backend that `--backend name` selects.

    With `any_dtype`, it replaces a type that the device lacks, or that the model overflows. The
    backend must also suit any `draft` model.
    """

    def shapes(dtype: str) -> Collection[AttentionShape]:
        typed = (own.clone(dtype=dtype) for own in (model, draft) if own)
        cached = cache_dtype(model.kv_cache_dtype, dtype)
        return {shape for own in typed for shape in own.attention_shapes(block_size, cached)}

    batch_invariant |= os.environ.get("VLLM_BATCH_INVARIANT", "0").lower() in ("1", "true")
    if not any_dtype:
        return model.clone(backend=select_backend(name, shapes(model.dtype), batch_invariant))
    fits = model.config.FITS_FLOAT16
    backend, dtype = select_with_dtype(name, model.dtype, fits, shapes, batch_invariant)
    return model.clone(backend=backend, dtype=dtype)
