"""Does it matter that BERT shows a random token or the true one in place of a fifth of its masks?

bertgpt sweep mask_mix --workdir runs/mask_mix
"""

from bertgpt import Experiment
from bertgpt.study.scales import scale


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    mixes = {"80-10-10": (0.8, 0.1, 0.1), "all masked": (1, 0, 0), "all random": (0, 1, 0)}
    return Experiment(
        base=f"modern_bert:{at.encoder}",
        config=at.config | at.masked | {"task.mask_rate": 0.15},
        variants={name: {"task.mix": mix} for name, mix in mixes.items()},
        then=at.finetune("tag"),
        metric="f1",
    )
