"""Is denoising better than language modelling or deshuffling? (Raffel et al. 2020, Table 4)

    bertgpt sweep t5_table4 --workdir runs/t5_table4

The published column is the GLUE average. The paper fine-tuned on all its tasks at once, as text to text. Here each task
has its own run and a linear head.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    rows: tables.Rows = {
        "BERT-style": (82.96, tables.WHOLE_TEXT | {"task.token_mask_rate": 0.15, "task.random_share": 0.1}),
        "prefix LM": (80.69, {"task.name": "prefix"}),
        "deshuffling": (73.17, tables.WHOLE_TEXT | {"task.shuffle_tokens": True}),
    }
    return tables.table("t5", size, rows, tables.glue(size))
