"""The Transformer. Nothing here reads a file or knows a config, a tokenizer or a family name.

To read it from the outside in: `transformer`, `stack`, `block`, then `attention` and `mlp`. `arch` lists the options.
`experts` is a layer that enters as a user's does, and `sown`, `roles` and `flops` serve any layer.
Letters in names are shapes, as `bertgpt/batch.py` explains.
"""
