"""Which of RoBERTa's changes to BERT's training help?

    bertgpt sweep roberta_changes --workdir runs/roberta_changes

Static and dynamic masks differ only when training takes more than one epoch.
"""

from bertgpt import Experiment, Variant
from bertgpt.study.scales import scale


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    bert = {"task.nsp": True, "task.dynamic": False}
    return Experiment(
        base=f"modern_bert:{setup.encoder}",
        config=setup.config | setup.masked | {"task.mask_rate": 0.15, "model.token_types": 2},
        variants={
            "BERT": bert,
            "no next sentence": bert | {"task.nsp": False},
            "dynamic masks": bert | {"task.dynamic": True},
            "4 times longer": Variant(bert, length=4),
        },
        then=setup.finetune("tag"),
        metric="f1",
    )
