"""Serves a real model with the installed jaxllm, and streams a chat from it.

python -m tests.smoke EXPECTED_BACKEND
"""

import sys
from importlib.metadata import files
from pathlib import Path

import openai

import jaxllm
from tests.fixtures import cases
from tests.helpers import serving

backend, model = sys.argv[1], cases.MODELS[0]
assert Path(jaxllm.__file__).is_relative_to(sys.prefix)
top_level = {file.parts[0] for file in files("jaxllm") if file.suffix in (".py", ".so")}
assert top_level == {"jaxllm"}, top_level

with serving(model, "--dtype", "float32", "--max-num-batched-tokens", 64) as (_, url, log):
    print(log)
    assert f"Backend: {backend}" in log
    assert ("the C++ kernels were not built" in log) == (backend == "xla")
    stream = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(
        model=model, messages=cases.CHATS[0], temperature=0, max_tokens=24, stream=True
    )
    reply = "".join(chunk.choices[0].delta.content for chunk in stream)
print(reply)
assert reply == cases.recorded(model)["reply_texts"][0]
