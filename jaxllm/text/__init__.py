"""Between text and tokens: the tokenizer, chat templates and incremental decoding."""
