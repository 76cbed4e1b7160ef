"""The `jaxllm` command. Commands import JAX only when they run, so that help is instant."""

import logging
import os
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError

from jaxllm.cli import bench, chat, doctor, run_batch, serve, verify, vllm
from jaxllm.errors import JaxllmError

app = App(name="jaxllm", help="LLM serving in pure JAX.", version=lambda: version("jaxllm"))
app.command(serve.serve)
app.command(run_batch.run_batch)
app.command(chat.chat)
app.command(bench.app)
app.command(verify.verify)
app.command(doctor.doctor)

log = logging.getLogger("jaxllm")

# The commands that take vLLM's command lines, each with its options.
LIKE_VLLM = {"serve": serve.OPTIONS, "run-batch": run_batch.OPTIONS}


def main() -> None:
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").upper()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))
    log.propagate = False
    try:
        app(own_words(sys.argv[1:]), print_error=False, exit_on_error=False)
    except BrokenPipeError:  # as in `jaxllm doctor | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (JaxllmError, CycloptsError) as error:
        print(f"jaxllm: error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JaxllmError) else 2)


def own_words(words: list[str]) -> list[str]:
    """Rewrites what is vLLM's in a command line, and says so in the log."""
    if not words or words[0] not in LIKE_VLLM or {"-h", "--help", "--version"} & {*words}:
        return words
    line = vllm.translate(words[1:], LIKE_VLLM[words[0]], os.environ)
    os.environ.update(line.variables)  # before huggingface_hub is imported, and reads them
    for note in line.notes:
        log.info(note)
    return [words[0], *line.words()]
