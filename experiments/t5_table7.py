"""How long should corrupted spans be? (Raffel et al. 2020, Table 7)

    bertgpt sweep t5_table7 --workdir runs/t5_table7

The published column is the GLUE average. The paper fine-tuned on all its tasks at once, as text to text. Here each task
has its own run and a linear head.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    published = {2: 83.54, 3: 83.49, 5: 83.40, 10: 82.85}
    rows: tables.Rows = {"i.i.d.": (83.28, {"task.iid": True})}
    rows |= {f"mean span {length}": (score, {"task.mean_span": length}) for length, score in published.items()}
    return tables.table("t5", size, rows, tables.glue(size))
