"""Ministral: Mistral in which `layer_types` says which layers have the window."""

from jaxllm.models.families import mistral

Model = mistral.Model
