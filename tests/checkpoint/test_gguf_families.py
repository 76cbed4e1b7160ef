"""Files from llama.cpp's own converter give the models that they were made from."""

import gguf
import numpy as np
import pytest

from jaxllm.checkpoint.gguf.header import read_header
from jaxllm.checkpoint.gguf.rearranged import Rearranged
from tests import gguf_files, tiny
from tests.checkpoint.test_gguf import DEQUANTIZE, values
from tests.helpers import all_logits, load


@pytest.mark.slow_cases("*", but=["qwen3_5_moe", "gemma4", "deepseek_v3", "nemotron_h"])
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


@pytest.mark.parametrize(
    ("kind", "head", "kept"),
    [("F16", 8, "F16"), ("Q5_0", 64, "Q5_0"), ("Q4_K", 256, "Q4_K"), ("Q4_K", 128, "Q8_0")],
)
def test_reordered_columns_are_rounded_again_only_if_they_split_a_block(tmp_path, kind, head, kept):
    stored = gguf_files.encode_all({"w": np.random.RandomState(0).randn(2, 6, 1024) / 9}, kind)
    source = read_header([gguf_files.write(tmp_path / "m.gguf", {}, stored)]).tensors["w"]
    rows, columns = np.array([4, 1, 2]), np.arange(1024).reshape(-1, head)[::-1].ravel()
    tensor = Rearranged.of(source, (2, 3, 1024), rows=rows, columns=columns)
    expected = gguf.dequantize(*stored["w"])[:, rows][..., columns]
    assert tensor.dtype == kept
    error = np.abs(expected).max() / 200 if kept != kind else 0
    half = tensor.read_part(2, slice(512, 1024))
    for weight, wanted in (tensor.read(), expected), (half, expected[..., 512:]):
        np.testing.assert_allclose(
            weight if kind == "F16" else DEQUANTIZE(weight), wanted, 0, error
        )
