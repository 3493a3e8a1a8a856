"""Which architecture and objective are best? (Raffel et al. 2020, Table 2)

    bertgpt sweep t5_table2 --workdir runs/t5_table2

The published column is the GLUE average. The paper fine-tuned on all its tasks at once, as text to text. Here each task
has its own run and a linear head.
"""

from typing import Any

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    layers = tables.setting("t5", size).layers
    one_stack = tables.as_decoder(layers) | {"task.decoder_only": True}
    # For each shape: its keys, and its scores with denoising and with language modelling.
    shapes: dict[str, tuple[dict[str, Any], float, float]] = {
        "encoder-decoder": ({}, 83.28, 79.56),
        "shared": ({"model.share_stacks": True}, 82.81, 79.60),
        "half the layers": ({"model.encoder_layers": layers // 2, "model.decoder_layers": layers // 2}, 80.88, 78.67),
        "language model": (one_stack, 74.70, 73.78),
        "prefix LM": (one_stack | {"model.bidirectional": "prefix"}, 81.82, 79.68),
    }
    rows: tables.Rows = {}
    for name, (keys, denoising, language_modelling) in shapes.items():
        rows[f"{name}, denoising"] = (denoising, keys | {"task.iid": True})
        rows[f"{name}, LM"] = (language_modelling, keys | {"task.name": "prefix"})
    # The plain language model has no input and target: it predicts every token.
    rows["language model, LM"] = (73.78, tables.as_decoder(layers) | {"task.name": "causal"})
    return tables.table("t5", size, rows, tables.glue(size))
