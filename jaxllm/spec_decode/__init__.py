"""Speculative decoding: proposers of draft tokens, which the next step verifies."""
