"""Does the mix of masked, kept and random tokens matter? (Devlin et al. 2019, Table 8)

    bertgpt sweep bert_table8 --workdir runs/bert_table8

The published column is MNLI. The variants are named for the paper's percentages: masked, kept, random.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    published = {
        (80, 10, 10): 84.2,
        (100, 0, 0): 84.3,
        (80, 0, 20): 84.1,
        (80, 20, 0): 84.4,
        (0, 20, 80): 83.7,
        (0, 0, 100): 83.6,
    }
    rows: tables.Rows = {}
    for (masked, kept, random), score in published.items():
        rows[f"{masked}-{kept}-{random}"] = (score, {"task.mix": [masked, random, kept]})
    return tables.table("bert", size, rows, tables.glue(size, "mnli"))
