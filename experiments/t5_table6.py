"""How much of the text should be corrupted? (Raffel et al. 2020, Table 6)

    bertgpt sweep t5_table6 --workdir runs/t5_table6

The published column is the GLUE average. The paper fine-tuned on all its tasks at once, as text to text. Here each task
has its own run and a linear head.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    published = {0.1: 82.82, 0.15: 83.28, 0.25: 83.00, 0.5: 81.27}
    rows: tables.Rows = {
        f"{rate:.0%}": (score, {"task.iid": True, "task.mask_rate": rate}) for rate, score in published.items()
    }
    return tables.table("t5", size, rows, tables.glue(size), baseline="15%")
