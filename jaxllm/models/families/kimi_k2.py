"""Kimi K2: DeepSeek V3 under another name."""

from jaxllm.models.families import deepseek_v3

Model = deepseek_v3.Model
