import pytest

from tests import families


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return families.write_checkpoint(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture
def _two_buckets():
    """These tests pick programs by their buckets, so `--quick-compile` must leave them all."""
