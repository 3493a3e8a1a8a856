"""Are dynamic masks better than static ones? (Liu et al. 2019, Table 1)

    bertgpt sweep roberta_table1 --workdir runs/roberta_table1

The published column is MNLI-m. The two differ only where the text is read many times, so give a small corpus.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    rows: tables.Rows = {
        "static": (84.3, {"task.nsp": True, "task.dynamic": False, "task.static_masks": 10}),
        "dynamic": (84.0, {"task.nsp": True, "task.dynamic": True}),
    }
    return tables.table("bert", size, rows, tables.glue(size, "mnli"))
