"""What transformers computes. Run with a job's JSON file, which it replaces with the results."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def run(folder: str, prompt: list[int], count: int, ids: list[int], encoded: int) -> dict[str, Any]:
    torch, transformers = import_module("torch"), import_module("transformers")
    torch.set_grad_enabled(False)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    auto = transformers.AutoModelForSeq2SeqLM if encoded else transformers.AutoModelForCausalLM
    if not encoded and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
    )
    # Without the checkpoint's penalties and end tokens.
    start = ids[encoded] if encoded else None
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start)
    given = torch.tensor([prompt])
    tokens = model.generate(given, attention_mask=given >= 0, max_new_tokens=count)[0, -count:]

    source, target = torch.tensor([ids[:encoded]]), torch.tensor([ids[encoded:]])
    logits = (model(source, decoder_input_ids=target) if encoded else model(target)).logits[0]
    logprobs = logits[:-1].gather(1, target.T[1:])[:, 0] - logits[:-1].logsumexp(-1)
    return {
        "model_type": config.model_type,
        "tokens": tokens.tolist(),
        "logprobs": logprobs.tolist(),
    }


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(json.dumps(run(**json.loads(file.read_text()))))
