"""Where does ELECTRA's gain come from? (Clark et al. 2020, Table 5)

    bertgpt sweep electra_table5 --workdir runs/electra_table5

The published column is the GLUE average. Every variant gets the same FLOPs, with its generator's counted.
"""

from bertgpt import Experiment
from bertgpt.study import tables


def get_experiment(size: str = "tiny") -> Experiment:
    with_generator = {"task.name": "electra", "model.generator_share": 1 / 3 if size == "base" else 1 / 4}
    detecting = with_generator | {"model.token_head": False, "model.pooler": "gelu"}
    rows: tables.Rows = {
        "BERT": (82.2, {"task.nsp": False, "task.dynamic": True}),
        "ELECTRA": (85.0, detecting),
        "all-tokens MLM": (84.3, with_generator | {"task.objective": "all_tokens_mlm"}),
        "replace MLM": (82.4, with_generator | {"task.objective": "replace_mlm"}),
        "ELECTRA 15%": (82.4, detecting | {"task.objective": "detect_masked"}),
    }
    return tables.table("bert", size, rows, tables.glue(size), equal="flops")
