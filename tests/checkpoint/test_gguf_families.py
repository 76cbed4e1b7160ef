"""Files from llama.cpp's own converter give the models that they were made from."""

import numpy as np
import pytest

from tests import gguf_files, tiny
from tests.checkpoint.test_gguf import values
from tests.helpers import all_logits, load


@pytest.mark.slow_cases("*", but=["gemma4"])
@pytest.mark.parametrize("name", gguf_files.CONVERTED)
def test_a_converted_file_has_its_checkpoints_weights_and_logits(tmp_path, name):
    original = load(gguf_files.write_patterned(tmp_path, name), "xla")
    converted = load(gguf_files.converted_file(tmp_path, name), "xla")
    ours, theirs = values(converted[1]), values(original[1])
    assert ours.keys() == theirs.keys()
    for key in ours:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-6, err_msg=key)
    logits = [all_logits(*pair, tiny.TOKENS[:100]) for pair in (converted, original)]
    np.testing.assert_allclose(*logits, atol=1e-4)
