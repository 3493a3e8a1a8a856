"""The Transformer. Nothing here reads a file or knows a config, a tokenizer or a family name."""
