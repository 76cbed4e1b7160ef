"""Between text and tokens: the tokenizer, chat templates, decoding, parsers and grammars."""
