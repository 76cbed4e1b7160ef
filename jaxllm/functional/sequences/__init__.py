"""`score`, `logits` and `embed`: passes over whole sequences, which have gradients."""
