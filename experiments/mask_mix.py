"""Does it matter that BERT shows a random token or the true one in place of a fifth of its masks?

    bertgpt sweep mask_mix --workdir runs/mask_mix

An encoder is pretrained with each mix, and then compared by its F1 after fine-tuning for tagging.
"""

from bertgpt import Experiment
from bertgpt.study.scales import scale

# The shares of the predicted tokens that are masked, replaced by a random token, and left unchanged.
MIXES = {
    "80-10-10": (0.8, 0.1, 0.1),
    "all masked": (1, 0, 0),
    "all random": (0, 1, 0),
}


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    return Experiment(
        base=f"modern_bert:{setup.encoder}",
        config=setup.config | setup.masked | {"task.mask_rate": 0.15},
        variants={name: {"task.mix": mix} for name, mix in MIXES.items()},
        then=setup.finetune("tag"),
        metric="f1",
    )
