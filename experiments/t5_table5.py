"""Which kind of denoising is best? (Raffel et al. 2020, Table 5)

    bertgpt sweep t5_table5 --workdir runs/t5_table5

The published column is the GLUE average. The paper fine-tuned on all its tasks at once, as text to text. Here each task
has its own run and a linear head.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    masks = tables.WHOLE_TEXT | {"task.token_mask_rate": 0.15}
    rows: tables.Rows = {
        "sentinels": (83.28, {"task.iid": True}),
        "BERT-style": (82.96, masks | {"task.random_share": 0.1}),
        "MASS-style": (82.32, masks),
        "dropped tokens": (84.44, {"task.iid": True, "task.drop": True}),
    }
    return tables.table("t5", size, rows, tables.glue(size))
