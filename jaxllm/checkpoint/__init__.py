"""Finds a checkpoint by its hub id or path, and reads its config, tokenizer and weights."""
