"""Train tokenizers, look at their pieces and merges, and compare what they cost.

example:
  bertgpt tokenizer train corpus/ --kind wordpiece --vocab-size 8000 --out tokenizers/mine
"""

COMMANDS = ("train", "encode", "merges", "compare")
