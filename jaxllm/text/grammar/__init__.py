"""The pieces of a grammar for llguidance: JSON schemas, Lark rules, and limits on both."""
