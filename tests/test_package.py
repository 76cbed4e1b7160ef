import subprocess
import sys

import pytest

import jaxllm


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_help_answers_without_jax_or_a_web_framework():
    run(
        "import sys; from jaxllm.cli import app\n"
        "for command in ([], ['serve'], ['chat'], ['doctor']): app.help_print(command)\n"
        "assert not {'jax', 'litestar', 'uvicorn'} & set(sys.modules)"
    )


def test_importing_every_public_name_starts_no_backend_and_changes_no_setting():
    run(
        "import sys, jax, flax; from jax._src import xla_bridge; before = dict(jax.config.values)\n"
        "from jaxllm import *\n"
        "assert not xla_bridge.backends_are_initialized() and 'litestar' not in sys.modules\n"
        "assert before.items() <= jax.config.values.items()"
    )


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Engine"):
        _ = jaxllm.Engine
