"""A tiny checkpoint of each kind of embedding model and classifier, and texts for them."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

from tests import families, tiny
from tests.fixtures import cases

BERT = {"model_type": "bert", "vocab_size": 300, "hidden_size": 72, "intermediate_size": 100}
BERT |= {"num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 202}
ROBERTA = BERT | {"model_type": "roberta", "type_vocab_size": 1, "pad_token_id": 2}
MPNET = BERT | {"model_type": "mpnet"}
DISTILBERT = {"model_type": "distilbert", "vocab_size": 300, "dim": 72, "hidden_dim": 100}
DISTILBERT |= {"n_layers": 2, "n_heads": 6, "max_position_embeddings": 202}
DECODER = tiny.BASE | {"pad_token_id": 2}
QWEN3 = families.CONFIGS["qwen3"] | {"tie_word_embeddings": True}
PROMPTS = {"prompts": {"query": "Find this: ", "passage": "A text: "}}
EVERY_MODE = ["weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]


def labels(*names):
    return {"id2label": dict(enumerate(names))}


# Each has a config, its class, and then a Pooling module's config, dense layers and other settings.
EMBEDDERS = {
    "bert": (BERT, "BertModel", {"pooling_mode_mean_tokens": True}, [], PROMPTS),
    "roberta": (
        ROBERTA,
        "RobertaForMaskedLM",
        {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
        [(40, "activation.Tanh", True), (24, "linear.Identity", False)],
        {},
    ),
    "xlm-roberta": (
        ROBERTA | {"model_type": "xlm-roberta"},
        "XLMRobertaModel",
        {"pooling_mode": EVERY_MODE, "include_prompt": False},
        [],
        PROMPTS | {"default_prompt_name": "passage"},
    ),
    "mpnet": (MPNET, "MPNetModel", {"pooling_mode": "mean"}, [], {}),
    "qwen3": (QWEN3, "Qwen3ForCausalLM", {"pooling_mode_lasttoken": True}, [], PROMPTS),
    "llama": (DECODER, "LlamaModel", {"pooling_mode": "weightedmean"}, [], {}),
}
CLASSIFIERS = {
    "bert-reranker": BERT | labels("LABEL_0"),
    "xlm-roberta-reranker": ROBERTA | {"model_type": "xlm-roberta"} | labels("LABEL_0"),
    "mpnet-classifier": MPNET | labels("a", "b") | {"problem_type": "multi_label_classification"},
    "distilbert-classifier": DISTILBERT | labels("sad", "calm", "glad"),
    "llama-reward": DECODER | labels("LABEL_0"),
    "gpt2-classifier": families.CONFIGS["gpt2"] | labels("no", "yes") | {"pad_token_id": 2},
}
CLASSES = {"bert": "Bert", "xlm-roberta": "XLMRoberta", "mpnet": "MPNet", "llama": "Llama"}
CLASSES |= {"distilbert": "DistilBert", "gpt2": "GPT2"}
MAX_LENGTH = 160
PROSE = (cases.FOLDER / "prose.txt").read_text()
TEXTS = ["The cat sat.", "x", "Héllo,  Wörld 北京\n", "a ! [SEP] </s> b", PROSE[:140]]
LONG = PROSE[:900]
PAIRS = [(TEXTS[0], text) for text in TEXTS[:4]]
LONG_PAIRS = [(TEXTS[0], LONG), (LONG, TEXTS[0]), (LONG, LONG[50:]), (LONG[50:], LONG)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]

REAL_EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REAL_TEXTS = [*TEXTS, "", "a <pad> b 🙂", LONG, PROSE]


def recorded(name):
    return json.loads((cases.FOLDER / "pooling.json").read_text())[name]


def config_of(name):
    if name in EMBEDDERS:
        return EMBEDDERS[name][0] | {"architectures": [EMBEDDERS[name][1]]}
    kind = CLASSES[CLASSIFIERS[name]["model_type"]]
    return CLASSIFIERS[name] | {"architectures": [f"{kind}ForSequenceClassification"]}


def write_tokenizer(folder, config):
    settings = {"model_max_length": MAX_LENGTH}
    if config["model_type"] in ("bert", "distilbert"):  # which often have no tokenizer.json
        letters = string.ascii_lowercase
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "北", *".,!", *letters]
        (folder / "vocab.txt").write_text("\n".join([*pieces, *(f"##{c}" for c in letters), ""]))
        (folder / "tokenizer.json").unlink()
        tiny.write_json(folder / "tokenizer_config.json", settings)
        return
    tokenizer = tiny.tokenizer_json()
    if "rms_norm_eps" not in config and "n_embd" not in config:
        frame = {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 1]}
        tokenizer["post_processor"] = frame | {"trim_offsets": True, "add_prefix_space": False}
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "!"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    if "Classification" in config["architectures"][0] and config["model_type"] == "llama":
        settings["chat_template"] = tiny.TEMPLATE
    tiny.write_json(folder / "tokenizer_config.json", settings)


def write_modules(folder, pooling, dense, settings):
    modules, rng = [("", "Transformer"), ("1_Pooling", "Pooling")], np.random.RandomState(0)
    (folder / "1_Pooling").mkdir()
    tiny.write_json(folder / "1_Pooling/config.json", pooling | {"word_embedding_dimension": 72})
    width = 144
    for size, activation, bias in dense:
        modules.append((f"{len(modules)}_Dense", "Dense"))
        (own := folder / modules[-1][0]).mkdir()
        config = {"in_features": width, "out_features": size, "bias": bias}
        config["activation_function"] = f"torch.nn.modules.{activation}"
        tiny.write_json(own / "config.json", config)
        shapes = {"linear.weight": (size, width)} | ({"linear.bias": (size,)} if bias else {})
        tensors = {key: np.float32(0.1 * rng.standard_normal(s)) for key, s in shapes.items()}
        save_file(tensors, own / "model.safetensors")
        width = size
    if "include_prompt" not in pooling:
        modules.append((f"{len(modules)}_Normalize", "Normalize"))
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    tiny.write_json(folder / "modules.json", listed)
    tiny.write_json(folder / "config_sentence_transformers.json", settings)
    own = {"max_seq_length": MAX_LENGTH, "do_lower_case": bool(dense)}
    tiny.write_json(folder / "sentence_bert_config.json", own)


def write_checkpoint(folder, name, shapes=None):
    config = config_of(name)
    tiny.write_checkpoint(folder, config, families.weights(shapes or recorded(name)["shapes"]))
    write_tokenizer(folder, config)
    if name in EMBEDDERS:
        write_modules(folder, *EMBEDDERS[name][2:])
    return folder
