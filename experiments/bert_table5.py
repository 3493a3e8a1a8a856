"""Do next-sentence prediction and reading both ways matter? (Devlin et al. 2019, Table 5)

    bertgpt sweep bert_table5 --workdir runs/bert_table5

The published column is MNLI-m. The paper's last row put a BiLSTM on the left-to-right model. Our heads are linear, so
that row would repeat the one before it, and is left out.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    layers = tables.setting("bert", size).layers
    rows: tables.Rows = {
        "BERT": (84.4, {"task.nsp": True, "task.mask_rate": 0.15}),
        "no NSP": (83.9, {"task.nsp": False, "task.mask_rate": 0.15}),
        "left to right, no NSP": (82.1, {"task.name": "causal", **tables.as_decoder(layers)}),
    }
    config = {key: value for key, value in tables.setting("bert", size).config.items() if not key.startswith("task.")}
    return tables.table("bert", size, rows, tables.glue(size, "mnli"), config=config)
