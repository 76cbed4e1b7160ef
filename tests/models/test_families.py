import numpy as np
import pytest

from tests import tiny
from tests.fixtures import cases
from tests.helpers import all_logits, load


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits_equal_transformers(tmp_path, name, backend):
    model, params = load(tiny.write_checkpoint(tmp_path, tiny.CONFIGS[name]), backend)
    logits = all_logits(model, params, tiny.TOKENS, step=90)
    with np.load(cases.FOLDER / "tiny_logits.npz") as expected:
        np.testing.assert_allclose(logits[tiny.POSITIONS], expected[name], atol=2e-4)
