"""The options of `jaxllm serve` that are the server's, and not the engine's."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from jaxllm.errors import JaxllmError
from jaxllm.options import SEVERAL

KEY_VARIABLES = ("JAXLLM_API_KEY", "VLLM_API_KEY")
SWITCH = Parameter(negative=())


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """The port to listen on. 0 takes any free one."""
    served_model_name: Annotated[tuple[str, ...], SEVERAL] = ()
    """The names that clients may ask for. Replies have the first, and later ones may have a *.
    By default, MODEL."""
    root_path: str = ""
    """The path under which a proxy offers the server. Routes answer with it and without it."""
    ssl_certfile: Path | None = None
    """Serve HTTPS with this certificate chain, in PEM."""
    ssl_keyfile: Path | None = None
    """Its private key, unless that is in the same file."""
    ssl_ca_certs: Path | None = None
    """The authorities that sign clients' certificates."""
    ssl_cert_reqs: Literal[0, 1, 2] = 0
    """Whether clients show a certificate: 0 for no, 1 if they have one, 2 for always."""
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
    disable_uvicorn_access_log: Annotated[bool, SWITCH] = False
    """Write no line to the log for each POST request."""
    disable_log_stats: Annotated[bool, SWITCH] = False
    """Write no statistics to the log."""
    otlp_traces_endpoint: str | None = None
    """Send an OpenTelemetry span for each request to this collector. Needs the extra otel."""
    allow_runtime_lora_updating: bool = False
    """Let clients load and unload LoRA adapters, from the server's disk or the hub."""
    timeout_keep_alive: Annotated[int, Parameter(env_var="VLLM_HTTP_TIMEOUT_KEEP_ALIVE")] = 120
    """Seconds for which an idle connection is kept open."""
    timeout_client: float = 120
    """Seconds for which a client may leave its request unfinished, or its reply unread."""
    max_num_queued_reqs: int = 8192
    """With this many prompts waiting, running or unread, further requests get status 429."""
    shutdown_delay: float | None = None
    """Seconds after SIGTERM for which /ready says 503 and requests are still taken. By default, 5
    if something has been asking /ready, and otherwise 0."""
    shutdown_timeout: float = 10
    """Seconds for which running requests may go on after that."""

    def __post_init__(self) -> None:
        # A secret that was never filled in arrives empty, and must not open the server.
        keys = self.api_key
        if keys is not None and not (keys and all(re.fullmatch("[!-~]+", key) for key in keys)):
            raise JaxllmError("--api-key must be printable ASCII, with no spaces, and not empty")
        if not self.host:
            raise JaxllmError("--host is empty; to listen on every interface, give 0.0.0.0")
        if self.root_path.strip("/"):
            object.__setattr__(self, "root_path", f"/{self.root_path.strip('/')}")
        else:
            object.__setattr__(self, "root_path", "")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise JaxllmError("the --ssl options need --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise JaxllmError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")
        for name, least in (
            ("timeout_keep_alive", 0),
            ("timeout_client", 0.1),
            ("max_num_queued_reqs", 1),
            ("shutdown_delay", 0),
            ("shutdown_timeout", 0),
        ):
            if (value := getattr(self, name)) is not None and not value >= least:
                flag = name.replace("_", "-")
                raise JaxllmError(f"--{flag} is {value}; it must be at least {least}")

    def check_environment(self) -> None:
        """Refuses an empty key variable, which the parser would treat as unset."""
        for name in KEY_VARIABLES:
            if name in os.environ and not self.api_key:
                raise JaxllmError(f"{name} is set and empty; give it a key, or unset it")
