"""The names by which clients ask for the model and its adapters."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from jaxllm.errors import JaxllmError, RequestError, brief


@dataclass(frozen=True)
class Catalog:
    own: Sequence[str]  # the model's name, and then other names or patterns for it
    adapters: Collection[str]  # which may change

    def __post_init__(self) -> None:
        for name in self.adapters:
            if name in self.own:
                raise JaxllmError(
                    f"--lora-modules has the name {name!r}, which is the model's own; "
                    "choose another"
                )

    @property
    def name(self) -> str:
        """What replies and metrics call the model."""
        return self.own[0]

    @property
    def names(self) -> list[str]:
        return [self.name, *(name for name in self.own[1:] if "*" not in name), *self.adapters]

    def adapter_for(self, name: str | None) -> str | None:
        """Returns None if a request's `model` means the model itself."""
        if name in self.adapters:
            return name
        if not name or name in self.own or any(fnmatchcase(name, own) for own in self.own[1:]):
            return None
        served = " or ".join(map(repr, self.names))
        message = f"the model {brief(name)} is not served here; use {served}"
        raise RequestError(message, "model", "model_not_found")
