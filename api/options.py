"""The options of `jaxllm serve` that are the server's, and not the engine's."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated

from cyclopts import Parameter

from jaxllm.errors import JaxllmError
from jaxllm.options import SEVERAL

KEY_VARIABLES = ("JAXLLM_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """The port to listen on. 0 takes any free one."""
    served_model_name: str | None = None
    """The name that clients ask for. By default, MODEL."""
    api_key: Annotated[tuple[str, ...] | None, SEVERAL, Parameter(env_var=KEY_VARIABLES)] = field(
        default=None, repr=False
    )
    """Clients must send one of these keys, as a Bearer token or in x-api-key."""
    allowed_origins: Annotated[tuple[str, ...], SEVERAL] = ()
    """The origins whose pages may call the server, or *. By default, none but its own."""
    allowed_hosts: Annotated[tuple[str, ...], SEVERAL] = ()
    """The names that clients may reach the server by, or *, beside localhost and IP addresses.
    By default any name will do, unless the server is on loopback and has no key."""
    log_requests: bool = False
    """Write each prompt to the log."""
    timeout_keep_alive: int = 120
    """Seconds for which an idle connection is kept open."""
    timeout_client: float = 120
    """Seconds for which a client may leave its request unfinished, or its reply unread."""
    max_num_queued_reqs: int = 8192
    """With this many prompts waiting, running or unread, further requests get status 429."""
    shutdown_timeout: float = 10
    """Seconds for which running requests may go on after SIGTERM."""

    def __post_init__(self) -> None:
        # A secret that was never filled in arrives empty, and must not open the server.
        keys = self.api_key
        if keys is not None and not (keys and all(re.fullmatch("[!-~]+", key) for key in keys)):
            raise JaxllmError("--api-key must be printable ASCII, with no spaces, and not empty")
        if not self.host:
            raise JaxllmError("--host is empty; to listen on every interface, give 0.0.0.0")
        for name, least in (
            ("timeout_keep_alive", 0),
            ("timeout_client", 0.1),
            ("max_num_queued_reqs", 1),
            ("shutdown_timeout", 0),
        ):
            if not (value := getattr(self, name)) >= least:
                flag = name.replace("_", "-")
                raise JaxllmError(f"--{flag} is {value}; it must be at least {least}")

    def check_environment(self) -> None:
        """Refuses an empty key variable, which the parser would treat as unset."""
        for name in KEY_VARIABLES:
            if name in os.environ and not self.api_key:
                raise JaxllmError(f"{name} is set and empty; give it a key, or unset it")


def check_names(model_name: str, adapters: Collection[str]) -> None:
    if model_name in adapters:
        raise JaxllmError(
            f"--lora-modules has the name {model_name!r}, which is the model's own; choose another"
        )
