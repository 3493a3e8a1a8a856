"""Train tokenizers, inspect their tokens and merges, and compare their token counts.

example:
  bertgpt tokenizer train corpus/ --kind wordpiece --vocab-size 8000 --out tokenizers/mine
"""

COMMANDS = ("train", "encode", "merges", "compare")
