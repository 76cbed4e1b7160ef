"""The `jaxllm` command. Commands import JAX only when they run, so that help is instant."""

import logging
import os
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError

from jaxllm.cli import bench, chat, doctor, serve, verify
from jaxllm.errors import JaxllmError

app = App(name="jaxllm", help="LLM serving in pure JAX.", version=lambda: version("jaxllm"))
app.command(serve.serve)
app.command(chat.chat)
app.command(bench.app)
app.command(verify.verify)
app.command(doctor.doctor)


def main() -> None:
    handler = logging.StreamHandler()
    logger = logging.getLogger("jaxllm")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(print_error=False, exit_on_error=False)
    except BrokenPipeError:  # as in `jaxllm doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (JaxllmError, CycloptsError) as error:
        print(f"jaxllm: error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JaxllmError) else 2)
