"""Drives the model with the scheduler's batches: the runner, the step loop and `LLM`."""
