"""XLM-RoBERTa, which differs from RoBERTa only in its vocabulary."""

from jaxllm.models.families import roberta

Model = roberta.Model
