"""The keys of a GGUF file that describe its model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.errors import JaxllmError, brief


class Keys(dict[str, Any]):
    """The metadata of one architecture, without its prefix.

    Indexing a missing key raises an error for the user.
    """

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.prefix = f"{architecture}."
        for key, value in metadata.items():
            if key.startswith(self.prefix):
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                self[key.removeprefix(self.prefix)] = plain

    def __missing__(self, key: str) -> Any:
        raise JaxllmError(f"its metadata has no {self.prefix}{key}")

    def allow(self, key: str, *values: Any) -> None:
        if key in self and self[key] not in values:
            raise JaxllmError(f"{self.prefix}{key} is {brief(self[key])}, which is not supported")

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Returns the values of those keys that the file has, under their new names."""
        return {name: self[key] for key, name in names.items() if key in self}

    def size(self, key: str) -> int:
        value = self[key]
        if not (isinstance(value, int) and value >= 1):
            raise JaxllmError(f"{self.prefix}{key} is {brief(value)}; expected a count")
        return value

    @property
    def num_layers(self) -> int:
        """`block_count` includes the layers of an MTP head."""
        count = self.size("block_count")
        if count > 4096:
            raise JaxllmError(f"{self.prefix}block_count is {count}, which is too many")
        return count - (self.get("nextn_predict_layers", 0) and self.size("nextn_predict_layers"))

    def each_layer(self, key: str) -> list[Any]:
        """A key may have one value for all layers, or one for each."""
        value, count = self[key], self.num_layers
        if isinstance(value, list) and len(value) < count:
            raise JaxllmError(f"{self.prefix}{key} has {len(value)} of {count} layers")
        return value[:count] if isinstance(value, list) else [value] * count

    def of_layers_with(self, key: str) -> Any:
        """The first value that is not 0, which stands for a layer that lacks the part."""
        return next(filter(None, self.each_layer(key)), None)
