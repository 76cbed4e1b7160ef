"""`init`: from a config to a model with random parameters, for training from scratch."""

import functools
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util
from jax.sharding import Mesh

from jaxllm.checkpoint.sentence_transformers import read_pooling
from jaxllm.checkpoint.settings import Settings
from jaxllm.checkpoint.source import FolderSource, HubSource, Source, open_source, read_token
from jaxllm.checkpoint.vision import PROCESSOR_FILES, read_vision
from jaxllm.distributed.placement import as_plain
from jaxllm.errors import ArgumentError, first_line
from jaxllm.files import read_bytes, read_json
from jaxllm.functional import checks
from jaxllm.functional.loading import home_device, on_devices
from jaxllm.layers.linear import NORMAL
from jaxllm.models.decoder import Decoder, Params
from jaxllm.models.families import build_model
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.ops.xla import XlaBackend
from jaxllm.text.tokenizer import FILES, Tokenizer
from jaxllm.text.wordpiece import WORDPIECES

Name = str | os.PathLike[str]
TOKENIZER_FILES = {*FILES, WORDPIECES} - {"config.json"}
VOCABULARIES = {FILES[0], WORDPIECES}


def init(
    config: Mapping[str, Any] | Name | Any,
    key: jax.Array,
    *,
    tokenizer: Name | None = None,
    dtype: str = "float32",
    backend: str = "auto",
    batch_invariant: bool = False,
    kv_cache_dtype: str = "auto",
    mesh: Mesh | None = None,
    enable_expert_parallel: bool = False,
    hf_token_path: Name | None = None,
) -> tuple[Decoder, Params]:
    """Returns a model and random parameters, as `load` would return them.

    `config` is a dict with the fields of a config.json, a transformers config, the path of such a
    file, or a folder or hub id, of which no weights are read. `tokenizer` is a folder or a hub id,
    whose tokenizer and image processor `save` and `LLM` will use in place of the config's own.
    """
    key, dtype = checks.key(key), checks.dtype(dtype)
    token_path = Path(hf_token_path).expanduser() if hf_token_path else None
    source = _open(config, tokenizer, token_path)
    settings = Settings.read(source)
    if settings.scheme:
        raise ArgumentError("config has a quantization_config, and new parameters are plain")
    model = build_model(settings.config, XlaBackend())
    model = model.with_config(pooling=read_pooling(source, model.config.pooling))
    model = model.with_config(vision=read_vision(source, model, {}, has_weights=False))
    eos_ids = settings.eos_ids | _tokenizer_ends(source, model.config.vocab_size)
    model = model.clone(
        dtype=settings.dtype or "float32" if dtype == "auto" else dtype,
        eos_ids=tuple(sorted(eos_ids)),
        folder=source.folder.absolute(),
        expert_parallel=enable_expert_parallel,
    )
    model = on_devices(model, kv_cache_dtype, mesh, backend, dtype == "auto", batch_invariant)
    return model, _random_params(model, key, settings.config.get("initializer_range"))


def _random_params(model: Decoder, key: jax.Array, spread: Any) -> Params:
    """Makes one parameter at a time, so that no device of a mesh needs room for them all."""
    if spread is not None and not (isinstance(spread, int | float) and 0 < spread < float("inf")):
        raise ArgumentError(f"config has the initializer_range {spread!r}; it must be above 0")
    specs, infos, params = choose_weight_specs(model), model.param_info(), {}
    placement = model.placement(specs, plain=True) if model.mesh else None
    normal = NORMAL if spread is None else jax.nn.initializers.normal(spread)
    for index, (path, spec) in enumerate(sorted(traverse_util.flatten_dict(specs).items())):
        make = normal if infos[path].init in (NORMAL, None) else infos[path].init
        weight = make(jax.random.fold_in(key, index), spec.shape).astype(spec.dtype)
        if placement:
            params[path] = as_plain(placement.put(path, weight))
        else:
            params[path] = jax.device_put(weight, home_device(model))
    return dict(traverse_util.unflatten_dict(params))


def _open(config: Any, tokenizer: Name | None, token_path: Path | None) -> Source:
    """A folder with the config, and with any tokenizer, from which `save` can copy them."""
    if not isinstance(tokenizer, str | os.PathLike | None):
        raise ArgumentError(f"tokenizer is a {type(tokenizer).__name__}; give a folder or a hub id")
    if isinstance(config, str | os.PathLike):
        if not (path := Path(config).expanduser()).is_file():
            source = open_source(os.fspath(config), None, token_path)
            if tokenizer is None:
                return source
            path = source.folder / "config.json"
        config = read_json(path)
    elif hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise ArgumentError(
            f"config is a {type(config).__name__}; expected a dict, a file, a folder or a hub id"
        )
    try:
        text = json.dumps(dict(config), indent=2)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"config cannot be written as JSON: {first_line(error)}") from None
    files = {"config.json": text.encode()}
    if tokenizer is not None:
        files |= _tokenizer_files(os.fspath(tokenizer), token_path)
    return open_source(_folder(frozenset(files.items())).name)


def _tokenizer_files(name: str, token_path: Path | None) -> dict[str, bytes]:
    """Its folder or repository need not have a model."""
    path = Path(name).expanduser()
    source: Source = FolderSource(name, path)
    if not path.is_dir():
        source = HubSource.open(name, None, read_token(token_path), FILES[0], FILES[:1])
    found = set(filter(source.fetch, {*TOKENIZER_FILES, *PROCESSOR_FILES}))
    if not found & VOCABULARIES:
        raise ArgumentError(f"tokenizer is {name!r}, which has no {FILES[0]}")
    return {file: read_bytes(source.folder / file) for file in found}


@functools.cache
def _folder(files: frozenset[tuple[str, bytes]]) -> Any:
    """It lasts as long as the process. Equal configs get one, and so share compiled programs."""
    folder = tempfile.TemporaryDirectory(prefix="jaxllm-")
    for name, contents in files:
        Path(folder.name, name).parent.mkdir(exist_ok=True)
        Path(folder.name, name).write_bytes(contents)
    return folder


def _tokenizer_ends(source: Source, vocab_size: int) -> set[int]:
    """Fetches the tokenizer, if there is one, and returns its end-of-sequence id."""
    if not VOCABULARIES & {*filter(source.fetch, TOKENIZER_FILES)}:
        return set()
    tokenizer = Tokenizer(source.folder)
    if tokenizer.size - len(tokenizer.added_tokens) > vocab_size:  # some models lack a few of those
        raise ArgumentError(
            f"tokenizer has {tokenizer.size:,} tokens, and config a vocab_size of {vocab_size:,}"
        )
    return set() if tokenizer.eos_id is None else {tokenizer.eos_id}
