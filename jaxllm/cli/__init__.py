"""The `jaxllm` command. Commands import JAX only when they run, so that help is instant."""

import logging
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError

from jaxllm.cli import bench, chat, serve, verify
from jaxllm.errors import JaxllmError

app = App(name="jaxllm", help="LLM serving in pure JAX.", version=lambda: version("jaxllm"))
app.command(serve.serve)
app.command(chat.chat)
app.command(bench.app)
app.command(verify.verify)


def main() -> None:
    handler = logging.StreamHandler()
    logger = logging.getLogger("jaxllm")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(print_error=False, exit_on_error=False)
    except (JaxllmError, CycloptsError) as error:
        print(f"jaxllm: error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JaxllmError) else 2)
