"""Tiny LoRA adapters with seeded weights. Their configs and tensor names are what peft saves."""

import functools
import json
import zlib

import numpy as np
from safetensors.numpy import save_file

from tests import families, tiny
from tests.fixtures import cases

# For each adapter, its model and its LoraConfig. One named after its model has every module.
SETTINGS = {
    "attention": ("llama", {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}),
    "all-linear": ("llama", {"r": 9, "use_rslora": True, "target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {"r": 2, "lora_alpha": 3, "target_modules": r".*\.(k|o|down)_proj"}
        | {"exclude_modules": ["layers.0.mlp.down_proj"], "alpha_pattern": {"o_proj": 7}}
        | {"rank_pattern": {"^model.layers.1.self_attn.k_proj": 5, r"layers\.0\..*": 1}},
    ),
    "one-layer": (
        "llama",
        {"r": 3, "target_modules": ["up_proj", "o_proj", "lm_head"], "layers_to_transform": [1]},
    ),
    "tied": (
        "llama-tied-linear-rope",
        {"r": 3, "target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    ),
    **{name: (name, {"r": 3, "lora_alpha": 5}) for name in families.CONFIGS},
}
OF_LLAMA = [name for name, (model, _) in SETTINGS.items() if model == "llama"]
DIFFERENTIATED = ["gpt2", "flan-t5"]
WRAPPER = "base_model.model."


def positions(name):
    """Those whose logits are recorded."""
    return families.positions(SETTINGS[name][0])[1::3]


@functools.cache
def recorded(name):
    return json.loads((cases.FOLDER / "adapters.json").read_text())[name]


def logits(name):
    with np.load(cases.FOLDER / "adapters.npz") as arrays:
        return arrays[name]


def tensors(name, shapes=None):
    """With the model's own embeddings and head, where peft saves a copy of them."""
    base = families.weights(families.recorded(SETTINGS[name][0])["shapes"])
    rng, made = np.random.RandomState(zlib.crc32(name.encode())), {}
    for key, shape in sorted((shapes or recorded(name)["shapes"]).items()):
        if "lora_" in key:
            size = 0.03 if ".q." in key else 0.1  # T5 does not scale its scores
            made[key] = (size * rng.standard_normal(shape)).astype(np.float32)
        else:
            alike = {own: tensor for own, tensor in base.items() if tensor.shape == tuple(shape)}
            module = key.replace(".base_layer", "").split(".")[-2]
            named = [tensor for own, tensor in alike.items() if own.split(".")[-2] == module]
            made[key] = next(iter(named or alike.values()))
    if SETTINGS[name][1].get("ensure_weight_tying"):  # the head's factors are the embeddings'
        for own, other in ("AB", "BA"):
            shared = made[f"{WRAPPER}model.embed_tokens.lora_embedding_{other}"]
            made[f"{WRAPPER}lm_head.lora_{own}.weight"] = shared.T.copy()
    return made


def write_adapter(folder, name, weights=None, config=None, **changes):
    folder.mkdir(exist_ok=True)
    tiny.write_json(folder / "adapter_config.json", (config or recorded(name)["config"]) | changes)
    save_file(tensors(name) if weights is None else weights, folder / "adapter_model.safetensors")
    return folder
