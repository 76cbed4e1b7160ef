"""The examples of docs/images.md, against SmolVLM."""

from tests import vision
from tests.clients.examples import run_example
from tests.fixtures.cases import FOLDER
from tests.helpers import serving

PHOTOS = FOLDER / "photos"


def test_the_openai_client():
    flags = "--mm-processor-kwargs", '{"size": {"longest_edge": 512}}'
    with serving(vision.REAL, *flags) as (_, url, _):
        answer = run_example("images.md", "Sending an image", [url.removesuffix("/v1")], PHOTOS)
    assert "cat" in answer.lower()


def test_the_python_example():
    engines, functions = run_example("images.md", "In Python", [], PHOTOS).lower().splitlines()
    assert "cat" in engines
    assert "cat" in functions
