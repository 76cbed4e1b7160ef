import pytest

from tests import families


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return families.write_checkpoint(tmp_path_factory.mktemp("tiny"), "llama")
