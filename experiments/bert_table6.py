"""Are deeper and wider encoders better? (Devlin et al. 2019, Table 6)

    bertgpt sweep bert_table6 --workdir runs/bert_table6

The published column is MNLI-m. The variants are named for the paper's layers, width and heads. The smaller sizes keep
their proportions: they divide the layers by 3, and the width and the heads as `SHRINK` says.
"""

from bertgpt import Experiment
from bertgpt.config import pick
from bertgpt.study import tables

SHAPES = {
    (3, 768, 12): 77.9,
    (6, 768, 3): 80.6,
    (6, 768, 12): 81.9,
    (12, 768, 12): 84.4,
    (12, 1024, 16): 85.7,
    (24, 1024, 16): 86.6,
}
SHRINK = {"tiny": (3, 8, 4), "small": (3, 2, 2), "base": (1, 1, 1)}


def get_experiment(size: str = "tiny") -> Experiment:
    divide_layers, divide_width, divide_heads = pick(SHRINK, size)
    rows: tables.Rows = {}
    for (layers, width, heads), published in SHAPES.items():
        shape = {
            "model.encoder_layers": layers // divide_layers,
            "model.windows": [
                0
            ],  # With the dial's local first layer, a model of one layer could not compare two texts.
            "model.width": width // divide_width,
            "model.heads": max(1, heads // divide_heads),
        }
        rows[f"{layers}-{width}-{heads}"] = (published, shape)
    return tables.table("bert", size, rows, tables.glue(size, "mnli"), baseline="12-768-12")
