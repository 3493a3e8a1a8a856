"""What should fill a row, and is next-sentence prediction needed? (Liu et al. 2019, Table 2)

    bertgpt sweep roberta_table2 --workdir runs/roberta_table2

The published column is MNLI-m.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    published = {"segment_pair": 84.0, "sentence_pair": 82.9, "full_sentences": 84.7, "doc_sentences": 84.7}
    rows: tables.Rows = {}
    for name, score in published.items():
        rows[name] = (score, {"task.inputs": name, "task.nsp": name.endswith("pair"), "task.dynamic": True})
    return tables.table("bert", size, rows, tables.glue(size, "mnli"))
