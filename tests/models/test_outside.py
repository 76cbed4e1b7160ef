"""A family from outside the package."""

import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import pytest
from flax import traverse_util

from jaxllm import JaxllmError, models
from jaxllm.models import Linear
from jaxllm.models.adapters import find_targets
from jaxllm.models.weight_specs import choose_weight_specs
from jaxllm.ops.xla import XlaBackend
from jaxllm.quantized import QuantizedWeight
from tests import families, tiny

RUN = """
import sys, jaxllm
model, params, _ = jaxllm.load(sys.argv[1])
print(jaxllm.generate(model, params, [{}], [50], max_tokens=24, stop_ids=()).tokens[0].tolist())
"""
MODULE = """
from dataclasses import dataclass

from jaxllm.models import Config, Decoder


@dataclass(frozen=True, kw_only=True)
class MyConfig(Config):
    QK_NORM = "rotated heads"
    ALIASES = {"depth": "num_hidden_layers"}


class Model(Decoder):
    CONFIG = MyConfig
    RENAMES = {"q_norm": "query_layernorm", "k_norm": "key_layernorm"}
"""


def test_an_installed_package_can_bring_a_family(tmp_path):
    """It is Hunyuan under other names."""
    name, info = "hunyuan_v1_dense", tmp_path / "mine-1.0.dist-info"
    config = families.CONFIGS[name] | {"model_type": "mine", "depth": 2, "num_hidden_layers": None}
    tiny.write_json(families.write_checkpoint(tmp_path, name) / "config.json", config)
    info.mkdir()
    Path(info, "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    Path(info, "entry_points.txt").write_text("[jaxllm.families]\nmine = mine:Model\n")
    Path(tmp_path, "mine.py").write_text(MODULE)
    command = [sys.executable, "-c", RUN.format(families.PROMPTS[0]), tmp_path]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert printed.decode().strip() == str(families.recorded(name)["greedy"][0])


class OddNames(models.Layer):
    """None of its names tells what the weight is for."""

    @nn.compact
    def __call__(self, x, state, step):
        width = x.shape[1]
        x = Linear(width, width, True, (None, "embed"), name="x_proj")(x, step)
        x = Linear(width, width, name="dense")(x, step)
        x = Linear(width, width, role="small_projection", name="decay")(x, step)
        x = Linear(width, width, role="router", name="route_proj")(x, step)
        return x + Linear(width, 3, name="position_proj").table(step)[0], state


def test_roles_and_not_names_decide_what_is_quantized_and_adapted():
    class Model(models.Decoder):
        LAYER = OddNames

    model = Model(models.Config.read(tiny.BASE | {"num_hidden_layers": 1}), XlaBackend())
    specs = traverse_util.flatten_dict(choose_weight_specs(model, "int8"))
    quantized = {path[-2] for path, spec in specs.items() if isinstance(spec, QuantizedWeight)}
    assert quantized == {"embed_tokens", "lm_head", "x_proj", "dense"}
    assert {name.rpartition(".")[2] for name in find_targets(model)} == quantized | {"decay"}


def test_an_unknown_role_is_refused():
    class Model(models.Decoder):
        def embed(self, tokens, positions, step):
            return Linear(8, 8, role="positions", name="more").rows(positions, step)

    with pytest.raises(JaxllmError, match="role is 'positions'; expected one of"):
        Model(models.Config.read(tiny.BASE), XlaBackend()).param_shapes()


def test_only_a_decoder_can_be_registered():
    with pytest.raises(JaxllmError, match="expected a Decoder class"):
        models.register("mine", models.Layer)
