"""Which noise teaches an encoder-decoder most? (Lewis et al. 2020, Table 1)

    bertgpt sweep bart_table1 --workdir runs/bart_table1

The published column is F1 on SQuAD 1.1. The paper gives no rates for these runs, so each corrupts 30% of the tokens, as
its final model does.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    layers = tables.setting("bart", size).layers
    plain = tables.WHOLE_TEXT
    rows: tables.Rows = {
        "infilling": (90.8, plain | {"task.mask_rate": 0.3}),
        "masking": (90.4, plain | {"task.token_mask_rate": 0.3}),
        "deletion": (90.4, plain | {"task.delete_rate": 0.3}),
        "rotation": (77.2, plain | {"task.rotate_rate": 1.0}),
        "sentence shuffle": (85.4, plain | {"task.permute_sentences": True}),
        "infilling and shuffle": (90.8, plain | {"task.mask_rate": 0.3, "task.permute_sentences": True}),
        "language model": (76.7, tables.as_decoder(2 * layers) | {"task.name": "causal"}),
    }
    return tables.table("bart", size, rows, tables.finetune(size, "qa"))
