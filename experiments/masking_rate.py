"""How much of the input should masked language modelling hide?

    bertgpt sweep masking_rate --workdir runs/masking_rate

An encoder is pretrained at each rate, and then compared by its F1 after fine-tuning for tagging.
"""

from bertgpt import Experiment
from bertgpt.study.scales import scale


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    return Experiment(
        base=f"modern_bert:{setup.encoder}",
        config=setup.config | setup.masked,
        variants={f"{rate:.0%}": {"task.mask_rate": rate} for rate in (0.01, 0.15, 0.4, 0.9)},
        baseline="15%",
        # Pretraining loss favours the rate that it is scored at, so a downstream task decides.
        then=setup.finetune("tag"),
        metric="f1",
    )
