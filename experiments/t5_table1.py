"""Does pretraining help? (Raffel et al. 2020, Table 1)

    bertgpt sweep t5_table1 --workdir runs/t5_table1

The published column is the GLUE average. The paper fine-tuned on all its tasks at once, as text to text. Here each task
has its own run and a linear head.
"""

from bertgpt import Experiment, Variant
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    untrained = Variant({"steps": 1, "optim.lr": 1e-30, "optim.warmup": 0}, tune={})
    rows: tables.Rows = {"baseline": (83.28, Variant({"task.iid": True})), "no pretraining": (66.22, untrained)}
    return tables.table("t5", size, rows, tables.glue(size))
