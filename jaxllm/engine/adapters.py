"""The LoRA adapters that an engine serves, which may change while it runs.

The device's stacks keep their shapes, so nothing is compiled. A new adapter takes a place in them
that no request is using, and a request keeps the adapter that it was made with until it ends.
"""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jaxllm.arrays import is_traced
from jaxllm.checkpoint.peft.adapter_file import AdapterFile
from jaxllm.errors import ArgumentError, RequestError, brief
from jaxllm.models.adapters import (
    Adapter,
    Lora,
    check_adapter,
    fill_stacks,
    find_targets,
    stack_shapes,
)
from jaxllm.models.decoder import Decoder, Params
from jaxllm.options import EngineOptions
from jaxllm.request.request import LoadedAdapter


class AdapterStore:
    """Any thread may load and unload."""

    def __init__(
        self, model: Decoder, options: EngineOptions, trees: Mapping[str, Any] | None = None
    ) -> None:
        """Checks the adapters of --lora-modules against the model, and does not read them yet.

        `trees` has more adapters, as pytrees. Only with it, even if empty, can `put` be used.
        """
        self._token_path: Path | None = options.hf_token_path
        self._files = {
            name: AdapterFile.open(path, model, self._token_path)
            for name, path in options.adapters.items()
        }
        self._trees = {name: _on_host(model, tree) for name, tree in (trees or {}).items()}
        self._may_change = trees is not None or bool(options.max_loras)
        self._num_spare = options.max_loras or 0
        self._least_rank = options.max_lora_rank if self._num_spare else 0
        self.by_name: dict[str, LoadedAdapter] = {}
        self._in_use = weakref.WeakValueDictionary[int, LoadedAdapter]()  # by their places
        self._versions = itertools.count()
        self._lock = threading.Lock()

    def shapes(self, model: Decoder) -> Params:
        """Those of the stacks, once the model has its backend."""
        return stack_shapes(model, self._first(lambda file: file.shapes), self._least_rank)

    def read(self, model: Decoder) -> Params:
        """Returns the first stacks. The model's weights must have been downloaded."""
        self._model, self._shapes = model, self.shapes(model)
        adapters = self._first(AdapterFile.read)
        self._values = adapters if self._may_change else []  # the host's copies, to stack again
        for index, name in enumerate([*self._files, *self._trees]):
            self._publish(name, index)
        return fill_stacks(model, adapters, self._shapes)

    def attach(self, install: Callable[[Params], None]) -> None:
        """`install` gives new stacks to the runner."""
        self._install = install

    def load(self, name: str, source: str, replaces: bool = False) -> None:
        """`source` is a folder or a hub id. If anything fails, nothing changes."""
        with self._lock:
            if name in self.by_name and not replaces:
                message = f"the adapter {brief(name)} is loaded; to replace it, set load_inplace"
                raise RequestError(message, "lora_name")
            index = self._free_place()
            file = AdapterFile.open(source, self._model, self._token_path)
            self._check_fit(file.shapes)
            self._replace(name, index, file.read())

    def put(self, name: str, adapter: Any) -> None:
        """Replaces an adapter in its own place, or adds one. No request may exist meanwhile."""
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"name is {brief(name)}; expected the adapter's name")
        values = _on_host(self._model, adapter)
        with self._lock:
            if name not in self.by_name and not self._num_spare:
                raise ArgumentError(
                    f"name is {brief(name)}, which is not in lora_modules; give the adapter there "
                    "at the start, or make room for new ones with max_loras"
                )
            self._check_fit(values)
            known = self.by_name.get(name)
            self._replace(name, known.index if known else self._free_place(), values)

    def unload(self, name: str) -> None:
        if self.by_name.pop(name, None) is None:
            raise RequestError(f"there is no adapter {brief(name)}", "lora_name", "model_not_found")

    def _first(self, read: Callable[[AdapterFile], Adapter]) -> list[Adapter]:
        return [*map(read, self._files.values()), *self._trees.values(), *[{}] * self._num_spare]

    def _replace(self, name: str, index: int, adapter: Adapter) -> None:
        values = [*self._values[:index], adapter, *self._values[index + 1 :]]
        with jax.default_device(jax.local_devices(backend=self._model.backend.platform)[0]):
            self._install(fill_stacks(self._model, values, self._shapes))
        self._values = values
        self._publish(name, index)

    def _publish(self, name: str, index: int) -> None:
        self.by_name[name] = self._in_use[index] = LoadedAdapter(index, next(self._versions))

    def _free_place(self) -> int:
        if len(self._in_use) == len(self._values):
            gc.collect()  # a request that was refused may still hold its adapter, in a cycle
        for index in range(len(self._values)):
            if index not in self._in_use:
                return index
        raise RequestError(
            f"all {len(self._values)} places for adapters are taken; unload one and let its "
            "requests end, or raise --max-loras"
        )

    def _check_fit(self, adapter: Adapter) -> None:
        shapes, targets = traverse_util.flatten_dict(self._shapes), find_targets(self._model)
        for module, lora in adapter.items():
            stack = shapes.get((*next(iter(targets[module].parts)), "down"))
            if stack is None:
                raise RequestError(
                    f"the adapter targets {module}, for which there is no room at run time; give "
                    "it in --lora-modules"
                )
            if lora.rank > stack.shape[1]:
                raise RequestError(
                    f"the adapter has rank {lora.rank}, and there is room for {stack.shape[1]}; "
                    "that is the rank in --lora-modules, or with --max-loras, --max-lora-rank"
                )


def _on_host(model: Decoder, adapter: Any) -> Adapter:
    """A checked copy, so that the caller may change or donate its own arrays."""
    copy = {}
    for name, lora in check_adapter(model, adapter).items():
        if is_traced(lora):
            raise ArgumentError("adapter is traced; give it to the engine outside jax.jit")
        a, b = (np.array(x, np.float32) for x in (lora.a, lora.b))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise ArgumentError(f"adapter[{name!r}] has NaN or infinite values")
        copy[name] = Lora(a, b, lora.scale)
    return copy
