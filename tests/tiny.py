"""Tiny checkpoints with seeded random weights, written alike for the tests and for transformers."""

import json

import numpy as np
from safetensors.numpy import save_file

BASE = {
    "model_type": "llama",
    "vocab_size": 300,  # above the tokenizer's highest id
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "torch_dtype": "float32",
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": BASE,
    "llama-tied-linear-rope": BASE
    | {"tie_word_embeddings": True, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3-rope-biases": BASE
    | {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE, "head_dim": 32}
    | {"attention_bias": True, "mlp_bias": True},
    "olmo2": BASE | {"model_type": "olmo2", "num_key_value_heads": 3, "rope_theta": 50_000},
}
LLAMA_3_8B = {  # for its shapes alone
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('unknown role ' + m.role) }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOKENS = np.random.RandomState(1).randint(2, 300, 300).tolist()
POSITIONS = [0, 1, 15, 16, 70, 127, 128, 255, 256, 299]  # whose logits are recorded


def weights(config):
    hidden, inner, vocab = (config[f"{n}_size"] for n in ("hidden", "intermediate", "vocab"))
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {"post_attention_layernorm.weight": (hidden,)}
    for module, bias, matrices in (
        ("self_attn", "attention_bias", {"q": q, "k": kv, "v": kv, "o": -q}),
        ("mlp", "mlp_bias", {"gate": inner, "up": inner, "down": -inner}),
    ):
        for name, size in matrices.items():
            shape = (size, hidden) if size > 0 else (hidden, -size)
            layer[f"{module}.{name}_proj.weight"] = shape
            if config.get(bias):
                layer[f"{module}.{name}_proj.bias"] = shape[:1]
    if config["model_type"] == "olmo2":
        layer["post_feedforward_layernorm.weight"] = (hidden,)
        layer |= {"self_attn.q_norm.weight": (q,), "self_attn.k_norm.weight": (kv,)}
    else:
        layer["input_layernorm.weight"] = (hidden,)

    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (vocab, hidden)
    rng = np.random.RandomState(0)
    return {
        name: (0.2 * rng.standard_normal(shape) + ("norm" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def tokenizer_json(style="byte-level", specials=()):
    """Either kind has <s>, </s>, all bytes and a few words, and starts a text with <s>."""
    if style == "byte-level":
        kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
        pieces = [chr(code) for code in kept + list(range(256, 256 + 68))]
        # The last two merges give part of a character, and a token that straddles two.
        merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["l", "l"], ["ð", "Ł"], ["¥", "æ"]]
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        parts = {"pre_tokenizer": level | {"use_regex": True}, "decoder": level}
    else:
        pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁Hdehlortw")
        merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["l", "l"], ["▁", "w"]]
        space = {"replacement": "▁", "prepend_scheme": "first", "split": False}
        decoders = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]
        parts = {
            "pre_tokenizer": {"type": "Metaspace", **space},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
    pieces = ["<s>", "</s>", *pieces, *map("".join, merges), *specials]
    added = [0, 1, *range(len(pieces) - len(specials), len(pieces))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return parts | {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": pieces[i], "special": True, **flags} for i in added],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, a],
            "pair": [start, a, b],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "merges": merges,
            "byte_fallback": style != "byte-level",
        },
    }


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def write_tokenizer(folder, style="byte-level", specials=(), **config):
    write_json(folder / "tokenizer.json", tokenizer_json(style, specials))
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", defaults | config)


def write_checkpoint(folder, config=BASE, tensors=None, shards=1):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    tensors = tensors or weights(config)
    files = [f"model-{i + 1}-of-{shards}.safetensors" for i in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    homes = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({n: t for n, t in tensors.items() if homes[n] == file}, folder / file)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder
