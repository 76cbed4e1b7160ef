"""A tiny checkpoint of each vision-language family, and chats with pictures for them."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests import families, tiny
from tests.fixtures import cases

FIRST = 266  # the id of a tokenizer's first image token
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOWER = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "patch_size": 2}
TOWER |= {"num_attention_heads": 2}
QWEN_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 2, "num_position_embeddings": 25}
QWEN_TOWER |= {"hidden_size": 32, "intermediate_size": 44, "out_hidden_size": 72}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
QWEN = {
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "image_processor": COLOURS
    | {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "merge_size": 2}
    | {"size": {"shortest_edge": 100, "longest_edge": 1200}},
    "processor": {"processor_class": "Qwen3VLProcessor"},
}
QWEN_IDS = {"image_token_id": FIRST, "vision_start_token_id": FIRST + 1}
QWEN_IDS |= {"vision_end_token_id": FIRST + 2, "video_token_id": FIRST + 3}
GEMMA4 = {
    "tokens": ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"],
    "roles": ["image", "boi", "eoi", "audio", "boa", "eoa"],
    "placeholder": "<|image|>",
    "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2}
    | {"max_soft_tokens": 70, "pooling_kernel_size": 3},
    "processor": {"processor_class": "Gemma4Processor"},
}
GEMMA4_TOWER = TOWER | {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 80}
GEMMA4_IDS = {"image_token_id": FIRST, "boi_token_id": FIRST + 1, "eoi_token_id": FIRST + 2}
# The Gemmas' window of 37 is shorter than a picture.
MODELS = {
    "idefics3": {
        "config": {"model_type": "idefics3", "image_token_id": FIRST, "scale_factor": 2}
        | {"text_config": tiny.BASE, "vision_config": TOWER | {"image_size": 16}},
        "tokens": [
            *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
        ],
        "placeholder": "<image>",
        "image_processor": COLOURS
        | {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 40}}
        | {"max_image_size": {"longest_edge": 16}},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 16},
    },
    "qwen3_vl": QWEN
    | {
        "config": families.CONFIGS["qwen3_vl"]
        | QWEN_IDS
        | {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}
    },
    "qwen3_5": QWEN
    | {"config": families.CONFIGS["qwen3_5"] | QWEN_IDS | {"vision_config": QWEN_TOWER}},
    "qwen3_5_moe": QWEN
    | {"config": families.CONFIGS["qwen3_5_moe"] | QWEN_IDS | {"vision_config": QWEN_TOWER}},
    "gemma3": {
        "config": families.CONFIGS["gemma3"]
        | {"mm_tokens_per_image": 49, "image_token_index": FIRST}
        | {"boi_token_index": FIRST + 1, "eoi_token_index": FIRST + 2}
        | {
            "vision_config": TOWER
            | {"model_type": "siglip_vision_model", "vision_use_head": False, "image_size": 28}
        },
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "roles": ["image", "boi", "eoi"],
        "placeholder": "<start_of_image>",
        "image_processor": {"image_processor_type": "Gemma3ImageProcessor", "do_pan_and_scan": None}
        | {"size": {"height": 28, "width": 28}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 49},
    },
    "gemma4": GEMMA4
    | {
        "config": families.CONFIGS["gemma4"]
        | GEMMA4_IDS
        | {"vision_config": GEMMA4_TOWER | {"standardize": True}}
    },
    "gemma4-small": GEMMA4
    | {
        "config": {"model_type": "gemma4", "text_config": families.CONFIGS["gemma4_text"]}
        | GEMMA4_IDS
        | {"vision_config": GEMMA4_TOWER | {"use_clipped_linears": True}}
    },
    "mistral3": {
        "config": families.CONFIGS["mistral3"]
        | {"image_token_index": FIRST, "multimodal_projector_bias": True}
        | {"vision_config": TOWER | {"model_type": "pixtral", "hidden_act": "silu"}},
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "placeholder": "[IMG]",
        "image_processor": {"image_processor_type": "PixtralImageProcessor", "patch_size": 2}
        | {"size": {"longest_edge": 38}},
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 2}
        | {"spatial_merge_size": 2},
    },
}
NEW_TOKENS = 12
# Sizes whose token counts are compared, since each family rounds them in its own way.
SIZES = [(1, 1), (5, 150), (150, 5), (17, 18), (40, 27), (26, 40), (333, 500), (999, 1000)]

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Each has the names of its photos, a question, and changes to the image processor.
QUESTIONS = [
    (["writing.png"], "What is written here?", {}),
    (["astronaut.jpg"], "Describe this picture.", {}),
    (["cat.jpg"], "What animal is this?", {}),
    (["coffee.jpg"], "What is in the picture?", {}),
    (["cat.jpg", "coffee.jpg"], "What is in the second picture?", {"do_image_splitting": False}),
]


def picture(height, width, seed=0):
    pixels = np.random.RandomState(seed).randint(0, 256, (height // 3 + 1, width // 3 + 1, 3))
    return Image.fromarray(pixels.astype(np.uint8).repeat(3, 0).repeat(3, 1)[:height, :width])


def photo(name):
    return Image.open(cases.FOLDER / "photos" / name)


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


CHATS = [
    [user(picture(30, 50), "What is this?")],
    [
        user("Compare", picture(64, 21, 1), picture(9, 9, 2)),
        {"role": "assistant", "content": "They differ."},
        user("And", picture(30, 50), "with this one?"),
    ],
    [user("No picture here.")],
]


def recorded(name):
    return json.loads((cases.FOLDER / "vision.json").read_text())[name]


def write_files(folder, name):
    """All but the weights."""
    own = MODELS[name]
    tokenizer = tiny.tokenizer_json(specials=["ĊĊ", "ĊĊĊ", *own["tokens"]])
    # Line ends merge, as Gemma's do with those that it puts around a picture.
    tokenizer["model"]["merges"] += [["Ċ", "Ċ"], ["ĊĊ", "Ċ"]]
    del tokenizer["added_tokens"][2:4]
    tokenizer["post_processor"] = None
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    roles = zip((f"{role}_token" for role in own.get("roles", ())), own["tokens"], strict=False)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<s>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": dict(roles)}
    tiny.write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", own["placeholder"]))
    tiny.write_json(folder / "config.json", own["config"])
    processor = own["processor"]
    if name.startswith("gemma4"):  # as transformers 5 saves them
        audio = {"feature_extractor_type": "Gemma4AudioFeatureExtractor"}
        processor |= {"image_processor": own["image_processor"], "feature_extractor": audio}
        processor |= {"video_processor": {"video_processor_type": "Gemma4VideoProcessor"}}
    else:
        tiny.write_json(folder / "preprocessor_config.json", own["image_processor"])
    tiny.write_json(folder / "processor_config.json", processor)


def write_checkpoint(folder, name, shapes=None):
    tensors = families.weights(shapes or recorded(name)["shapes"])
    for key, tensor in tensors.items():
        if key.endswith(("put_min", "put_max")):  # bounds that some values reach
            tensors[key] = np.array(tensor + (2 if key.endswith("max") else -2), np.float32)
    tiny.write_checkpoint(folder, MODELS[name]["config"], tensors)
    write_files(folder, name)
    return folder
