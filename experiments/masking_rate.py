"""How much of the input should masked language modelling hide?

bertgpt sweep masking_rate --workdir runs/masking_rate
"""

from bertgpt import Experiment
from bertgpt.study.scales import scale


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    return Experiment(
        base=f"modern_bert:{at.encoder}",
        config=at.config | at.masked,
        variants={f"{rate:.0%}": {"task.mask_rate": rate} for rate in (0.01, 0.15, 0.4, 0.9)},
        baseline="15%",
        # Pretraining loss favours the rate that it is scored at, so a downstream task is the judge.
        then=at.finetune("tag"),
        metric="f1",
    )
