"""Reads a PEFT LoRA adapter from a folder or the hub, and checks it against its model."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from jaxllm.checkpoint.matching import Parameters, find_parameters
from jaxllm.checkpoint.peft.config import CONFIG, MERGE, AdapterConfig
from jaxllm.checkpoint.source import FolderSource, HubSource, read_token
from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.errors import JaxllmError, first_line
from jaxllm.files import read_json
from jaxllm.layers.config import OTHER_MODALITIES
from jaxllm.models.adapters import HEAD, Adapter, Lora, Target, find_targets
from jaxllm.models.decoder import Decoder

log = logging.getLogger(__name__)

WEIGHTS = "adapter_model.safetensors"
WRAPPER = "base_model.model."
TENSOR = re.compile(
    r"(.+?)\.(lora_[AB]\.weight|lora_embedding_[AB]|(?:base_layer\.)?(?:weight|bias))"
)
OTHER_MODEL = "was it made for another model?"


@dataclass(frozen=True)
class AdapterFile:
    """An adapter whose config and shapes have been checked, and whose values are not yet read."""

    source: str
    file: Path
    model: Decoder
    shapes: Adapter  # with a ShapeDtypeStruct for each array
    tensors: dict[str, tuple[str, str]]  # the names of each module's a and b
    # Beside an adapter on the embeddings or the head, peft saves their weights too.
    copies: dict[str, tuple[str, ...]]  # such tensors, and the parameters that they replace

    @classmethod
    def open(cls, source: str, model: Decoder, token_path: Path | None = None) -> Self:
        """Opens the adapter at `source`, which is a folder or a hub id."""
        with _about(source):
            folder = _find_folder(source, token_path)
            config = AdapterConfig.read(read_json(folder / CONFIG))
            if not (folder / WEIGHTS).is_file():
                raise JaxllmError(
                    f"it has no {WEIGHTS}; jaxllm never unpickles adapter_model.bin; if you trust "
                    "one, load it with peft and call save_pretrained"
                )
            found = cls(source, folder / WEIGHTS, model, {}, {}, {})
            found._match(config)
        # Only a warning, since mirrors and fine-tunes of a model have other names.
        stated, own = config.base_model_name_or_path, hub_id(model)
        if stated and own and Path(stated).name.casefold() != Path(own).name.casefold():
            log.warning("The adapter %r was made for %r, and the model is %r", source, stated, own)
        return found

    def read(self) -> Adapter:
        """Reads the adapter as float32 numpy arrays.

        The model's own weights must have been downloaded.
        """
        with _about(self.source), _open(self.file) as file:

            def read(name: str) -> NDArray[np.float32]:
                array = np.asarray(file.get_tensor(name), np.float32)
                if not np.isfinite(array).all():
                    raise JaxllmError(f"tensor {name} has NaN or infinite values")
                return array

            self._check_copies(file)
            return {
                module: Lora(read(a), read(b), self.shapes[module].scale)
                for module, (a, b) in self.tensors.items()
            }

    def _check_copies(self, file: Any) -> None:
        """Refuses a copy that differs from the model's tensor by more than rounding.

        peft would compute with the copy, whereas jaxllm computes with the model's tensor.
        """
        if not self.copies:
            return
        try:
            parameters = _stored_parameters(self.model)
        except JaxllmError as error:
            raise JaxllmError(
                f"its tensor {next(iter(self.copies))} replaces one of the model's, and cannot be "
                f"compared with it ({error}); load the model from files that stay on disk, or "
                f"{MERGE}"
            ) from None
        for name, path in self.copies.items():
            (tensor,) = parameters[path].tensors
            if not tensor.approximates(file.get_tensor(name)):
                raise JaxllmError(
                    f"tensor {name} differs from the model's {tensor.name}; {OTHER_MODEL} If it "
                    f"changes that tensor on purpose, {MERGE}"
                )

    def _match(self, config: AdapterConfig) -> None:
        """Finds each tensor's module, and checks that the tensors agree with the config."""
        with _open(self.file) as file:
            headers = {name: file.get_slice(name) for name in file.offset_keys()}
            shapes = {name: tuple(header.get_shape()) for name, header in headers.items()}
            types = {name: header.get_dtype() for name, header in headers.items()}
        targets, prefixes = find_targets(self.model), (*self.model.PREFIXES, "")
        bare = {name: name.removeprefix(prefixes[0]) for name in targets}
        known = {prefix + bare[name]: name for prefix in prefixes for name in targets}
        spelt: dict[str, str] = {}  # each adapted module as the adapter names it
        factors: dict[str, dict[str, str]] = {}
        for name in sorted(shapes):
            if re.match(OTHER_MODALITIES, name.removeprefix(WRAPPER)):  # only text is served
                continue
            parsed = TENSOR.fullmatch(name.removeprefix(WRAPPER))
            module = known.get(parsed[1]) if parsed else None
            if parsed is None or module is None:
                raise JaxllmError(_unknown(name, parsed is not None and "lora_" in parsed[2]))
            if types[name] not in FLOATS:
                supported = ", ".join(FLOATS)
                raise JaxllmError(f"tensor {name} has type {types[name]}; supported: {supported}")
            if parsed[2] in factor_names(targets[module]):
                spelt[module] = parsed[1]
                factors.setdefault(module, {})[parsed[2]] = name
            elif "lora_" in parsed[2] or targets[module].is_inner:
                raise JaxllmError(_unknown(name, False))
            else:
                self._add_copy(name, shapes[name], module == HEAD)
        if not factors:
            raise JaxllmError(f"{WEIGHTS} has no LoRA tensors")
        for module, own in factors.items():
            self._add(module, spelt[module], targets[module], config, own, shapes)

        # An adapter for a model with fewer layers may have no tensor that is out of place.
        prefix = next((spelt[n].removesuffix(bare[n]) for n in spelt if n != HEAD), prefixes[0])
        for module, target in targets.items() if config.target_modules else ():
            name = spelt.get(module, prefix + bare[module])
            selected, tied = config.selects(name, target.is_inner), config.ensure_weight_tying
            if selected and module not in spelt and target.is_inner:
                raise JaxllmError(f"it has no tensors for {name}, which it targets; {OTHER_MODEL}")
            if module in spelt and not selected and not (tied and module == HEAD):
                raise JaxllmError(f"it has tensors for {name}, which {CONFIG} does not target")

    def _add(
        self,
        module: str,
        spelt: str,
        target: Target,
        config: AdapterConfig,
        tensors: dict[str, str],
        shapes: dict[str, tuple[int, ...]],
    ) -> None:
        """Checks the shapes of one module's two LoRA matrices, and records them."""
        rank, (a, b) = config.rank(spelt), factor_names(target)
        wanted = {a: (rank, target.in_features), b: (target.out_features, rank)}
        for factor, shape in wanted.items():
            if factor not in tensors:
                raise JaxllmError(f"it has no tensor {spelt}.{factor}")
            if (given := shapes[tensors[factor]]) != shape:
                ranked = given[:1] == (rank,) if factor == a else given[1:] == (rank,)
                raise JaxllmError(
                    f"tensor {tensors[factor]} has shape {given}, and this model at rank {rank} "
                    f"takes {shape}; {OTHER_MODEL if ranked else f'check the ranks in {CONFIG}'}"
                )
        down, up = (jax.ShapeDtypeStruct(wanted[factor], np.float32) for factor in (a, b))
        self.shapes[module] = Lora(down, up, config.scale(spelt))
        self.tensors[module] = tensors[a], tensors[b]

    def _add_copy(self, name: str, shape: tuple[int, ...], is_head: bool) -> None:
        owner, leaf = self.model.head_name if is_head else "embed_tokens", name.rpartition(".")[2]
        own = self.model.param_shapes()[owner].get(leaf)
        if own is None:
            raise JaxllmError(_unknown(name, False))
        if own.shape != shape:
            raise JaxllmError(
                f"tensor {name} has shape {shape}, and the model's has {own.shape}; {OTHER_MODEL} "
                f"If it adds tokens, {MERGE}"
            )
        self.copies[name] = owner, leaf


def factor_names(target: Target) -> tuple[str, str]:
    """Returns how peft's tensor names end for a module's `a` and `b`."""
    if target.is_embedding:
        return "lora_embedding_A", "lora_embedding_B"
    return "lora_A.weight", "lora_B.weight"


def hub_id(model: Decoder) -> str | None:
    """Returns the model's hub id, or None if its folder is not in the hub's cache."""
    cached = re.search(r"models--([^/]+)/snapshots/\w+$", Path(model.folder or "").as_posix())
    return cached[1].replace("--", "/") if cached else None


def _unknown(name: str, is_lora: bool) -> str:
    """Returns the error message for a tensor that has no place in the model."""
    if not is_lora:
        return f"tensor {name} is not part of plain LoRA, and is not supported; {MERGE}"
    if re.search(r"\.(experts|gate|wpe|embed_positions|shared|embed_tokens)\.", name):
        return (
            f"tensor {name} is not supported: experts, routers, position tables and an "
            f"encoder-decoder's embeddings take no adapter; {MERGE}"
        )
    return f"tensor {name} is for a module that this model does not have; {OTHER_MODEL}"


def _stored_parameters(model: Decoder) -> Parameters:
    """Finds the model's tensors again, in the files that it was loaded from."""
    if model.gguf_files:
        from jaxllm.checkpoint.gguf.source import GgufSource  # its library is slow to import

        return GgufSource.of(model).parameters(model)
    return find_parameters(FolderSource(str(model.folder), model.origin()), model)


def _find_folder(source: str, token_path: Path | None) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise JaxllmError(f"it has no {CONFIG}; give the folder that peft saved")
        return path
    if path.exists():
        raise JaxllmError("it is a file; give the adapter's folder, or a hub id")
    if source.startswith((os.sep, ".", "~")):
        raise JaxllmError("there is no such folder")
    found = HubSource.open(source, None, read_token(token_path), CONFIG, (WEIGHTS,))
    found.fetch(WEIGHTS)
    return found.folder


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise JaxllmError(f"{file} is truncated or damaged ({first_line(error)})") from None


@contextlib.contextmanager
def _about(source: str) -> Iterator[None]:
    """Puts the adapter's name in front of any error's message."""
    try:
        yield
    except JaxllmError as error:
        raise JaxllmError(f"adapter {source}: {error}") from None
