"""Tiny checkpoints with eight heads, so that two and four devices can share them."""

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from jaxllm.models.families import build_model, text_fields
from jaxllm.ops.xla import XlaBackend
from tests import families, tiny

HEADS = ("num_attention_heads", "n_head", "num_heads")
DOUBLED = ("linear_num_", "mamba_num_heads", "n_groups")


def write_wide(folder, name, **changes):
    """Four devices outnumber its KV heads, and divide neither its vocabulary nor its MLPs."""
    config = text_fields(families.CONFIGS[name])
    config |= {key: 301 for key in config if key.startswith("vocab_size")}
    config |= {key: 8 for key in HEADS if key in config}
    config |= {key: 96 for key in ("hidden_size", "n_embd", "n_embed") if key in config}
    config |= {key: 2 for key in ["num_key_value_heads"] if key in config}
    config |= {key: config[key] + 2 for key in config if key.endswith("intermediate_size")}
    config |= {key: 2 * config[key] for key in config if key.startswith(DOUBLED)}
    model, shapes = build_model(config | changes, XlaBackend()), {}
    for path, leaf in flatten_dict(model.param_shapes()).items():
        stored = model.stored(path)
        shapes |= dict.fromkeys(stored.names(leaf.shape), stored.shape(leaf.shape))
    return tiny.write_checkpoint(folder, config | changes, families.weights(shapes))


def mesh_of(**sizes):
    devices = jax.devices()[: np.prod(list(sizes.values()))]
    return Mesh(np.reshape(devices, list(sizes.values())), tuple(sizes))
