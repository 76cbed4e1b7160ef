"""Quantized safetensors checkpoints: FP8, FP4, compressed-tensors, AWQ and GPTQ."""
