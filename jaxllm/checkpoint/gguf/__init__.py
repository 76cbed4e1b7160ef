"""GGUF files: their metadata as a Hugging Face folder, and their tensors as they are stored."""
