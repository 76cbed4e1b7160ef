"""The tags in which models write their reasoning, by the names that --reasoning-parser takes."""

from dataclasses import dataclass
from typing import Literal

Thinking = Literal["never", "maybe", "begun"]  # "begun" if the prompt has opened the reasoning


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    label: str = ""  # a word after the opening, which is no part of the reasoning
    before_answer: str = ""  # the end of a header that comes between the closing and the answer
    sign: str = ""  # a tag that identifies models of this format; by default, `closing`


THINK_TAGS = ReasoningFormat("<think>", "</think>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|>", before_answer="<|message|>", sign="<|channel|>"
)
#: If a template has the tags of several, the first is chosen.
REASONING_FORMATS = {
    "openai_gptoss": HARMONY,
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought"),
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "kimi_k2", "qwen3"), THINK_TAGS),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}
