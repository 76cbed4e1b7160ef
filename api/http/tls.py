"""The server's side of TLS."""

import ssl
from typing import NoReturn

from jaxllm.api.options import ServerOptions
from jaxllm.errors import JaxllmError


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """Returns None if the server speaks plain HTTP."""
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, _refuse_password)
        if options.ssl_ca_certs:
            context.load_verify_locations(options.ssl_ca_certs)
    except OSError as error:
        files = filter(None, (options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs))
        raise JaxllmError(
            f"cannot set up TLS from {', '.join(map(str, files))}: {error.strerror}. The --ssl "
            "options take PEM files, with a certificate and its own key"
        ) from None
    return context


def _refuse_password() -> NoReturn:
    raise JaxllmError("the key for TLS is encrypted; give --ssl-keyfile one with no passphrase")
