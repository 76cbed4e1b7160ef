"""The layers that model families are built from. Activations are [tokens, features]."""
