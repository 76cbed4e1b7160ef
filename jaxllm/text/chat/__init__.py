"""Chat templates: finding one, probing what it can show, and fitting a conversation to it."""
