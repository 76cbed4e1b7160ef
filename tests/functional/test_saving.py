"""`save` replaces an earlier checkpoint, and destroys nothing else."""

import itertools
import os
from pathlib import Path

import chex
import jax
import pytest

import jaxllm
from jaxllm import JaxllmError
from tests import families, tiny


@pytest.fixture(scope="module")
def loaded(checkpoint):
    model, params, _ = jaxllm.load(checkpoint, backend="xla")
    return model, jax.tree.map(lambda x: x[::-1], params)


@pytest.fixture(scope="module")
def adapted(loaded):
    return loaded[0], jaxllm.new_adapter(loaded[0], jax.random.key(0), rank=2)


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def assert_holds(folder, params):
    chex.assert_trees_all_equal(jaxllm.load(folder, backend="xla")[1], params)


@pytest.mark.parametrize(
    "names",
    [
        ["config.json", "chat_template.jinja"],
        ["config.json", "pytorch_model.bin"],
        ["config.json", "model.safetensors"],  # of another program, whose config has no model_type
        ["tokenizer.json"],
        ["model.safetensors"],
        ["adapter_config.json", "adapter_model.bin"],
        ["adapter_model.safetensors"],
    ],
)
def test_a_folder_with_no_earlier_checkpoint_keeps_its_files(tmp_path, loaded, adapted, names):
    for name in names:
        (tmp_path / name).write_text('{"learning_rate": 1}')
    before = contents(tmp_path)
    with pytest.raises(JaxllmError, match=f"{names[0]}.*no earlier checkpoint"):
        jaxllm.save(*(adapted if "adapter" in names[0] else loaded), tmp_path)
    assert contents(tmp_path) == before


def test_an_adapter_and_a_model_replace_their_own_kind_only(tmp_path, loaded, adapted):
    (tmp_path / "notes.txt").write_text("mine")
    for saved in adapted, loaded:
        jaxllm.save(*saved, tmp_path)
    before = contents(tmp_path)
    jaxllm.save(adapted[0], jaxllm.new_adapter(adapted[0], jax.random.key(1), rank=3), tmp_path)
    changed = {name for name, content in contents(tmp_path).items() if content != before.get(name)}
    assert changed == {"adapter_config.json", "adapter_model.safetensors"}
    assert before["notes.txt"] == b"mine"


def test_files_that_no_save_wrote_outlive_the_checkpoint_beside_them(tmp_path, loaded):
    tiny.write_checkpoint(tmp_path, tiny.CONFIGS["olmo2"], shards=2)
    own = {"chat_template.jinja": "mine", "model-00001-of-00009.safetensors": "a spare"}
    for name, text in (own | {"tokenizer_config.json": "{}"}).items():
        (tmp_path / name).write_text(text)
    jaxllm.save(*loaded, tmp_path)
    assert_holds(tmp_path, loaded[1])
    found = contents(tmp_path)
    assert found.pop("chat_template.jinja.1.bak") == b"mine"
    assert found.pop("tokenizer_config.json.1.bak") == b"{}"
    assert found.pop("model-00001-of-00009.safetensors") == b"a spare"
    assert [*found] == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]


def test_all_tokenizer_files_are_saved_and_a_later_save_removes_them(tmp_path, loaded):
    origin = tiny.write_checkpoint(tmp_path / "origin")
    (origin / "additional_chat_templates").mkdir()
    (origin / "additional_chat_templates/tool_use.jinja").write_text(tiny.TEMPLATE)
    tiny.write_json(origin / "added_tokens.json", {"<new>": 264})
    jaxllm.save(*jaxllm.load(origin, backend="xla")[:2], tmp_path / "out")
    assert contents(tmp_path / "out").keys() == contents(origin).keys()
    for folder in "out", "fresh":
        jaxllm.save(*loaded, tmp_path / folder)
    (tmp_path / "out/additional_chat_templates").rmdir()
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "fresh").keys()


def test_links_are_replaced_and_what_they_point_to_is_not(tmp_path, loaded):
    blobs, folder = tiny.write_checkpoint(tmp_path / "blobs"), tmp_path / "links"
    folder.mkdir()
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(file)
    before = contents(blobs)
    jaxllm.save(jaxllm.load(folder, backend="xla")[0], loaded[1], folder)
    assert_holds(folder, loaded[1])
    assert contents(blobs) == before


@pytest.mark.parametrize(
    ("place", "family", "message"),
    [("models--a--b/snapshots/c0", "llama", "Hugging Face cache"), ("a", "gemma3", "vision tower")],
)
def test_a_checkpoint_that_cannot_be_replaced_without_loss_stays(tmp_path, place, family, message):
    (folder := tmp_path / place).mkdir(parents=True)
    before = contents(families.write_checkpoint(folder, family))
    with pytest.raises(JaxllmError, match=message):
        jaxllm.save(*jaxllm.load(folder, backend="xla")[:2], folder)
    assert contents(folder) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_save_that_stops_at_any_move_changes_nothing(tmp_path, loaded, monkeypatch, error):
    tiny.write_checkpoint(tmp_path, tiny.CONFIGS["olmo2"], shards=2)
    (tmp_path / "chat_template.jinja").write_text("mine")
    before, replace = contents(tmp_path), os.replace
    for failing in itertools.count():
        moves = itertools.count()

        def move(source, destination, failing=failing, moves=moves):
            if next(moves) == failing:
                raise error
            replace(source, destination)

        monkeypatch.setattr(Path, "replace", move)
        try:
            jaxllm.save(*loaded, tmp_path)
            break
        except (KeyboardInterrupt, JaxllmError):
            assert contents(tmp_path) == before
    assert failing > 4
    assert_holds(tmp_path, loaded[1])
