"""The implementations of Context: how a step's tokens meet the earlier ones."""
