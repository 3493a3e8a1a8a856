"""For tagging, is an encoder-decoder better pretrained by denoising than by deshuffling?

    bertgpt sweep deshuffling --then.train=train.conll --then.valid=dev.conll --workdir runs/deshuffling

These are two rows of `t5_table4`, judged by a task on which a very small model is well above chance.
"""

from bertgpt import Experiment, Finetune
from bertgpt.config import pick
from bertgpt.study.scales import NARROW_RUN, SHORT_FINETUNING
from bertgpt.study.tables import WHOLE_TEXT

# The recipe, the keys for pretraining, and those for fine-tuning.
SIZES = {
    "tiny": ("t5:tiny", NARROW_RUN | {"steps": 500}, SHORT_FINETUNING),
    "base": ("t5:d12", {"batch_size": 256, "steps": 20_000}, {"eval.every": 10**9}),
}


def get_experiment(size: str = "tiny") -> Experiment:
    base, config, finetuning = pick(SIZES, size)
    variants = {
        "denoising": WHOLE_TEXT | {"task.token_mask_rate": 0.15, "task.random_share": 0.1},
        "deshuffling": WHOLE_TEXT | {"task.shuffle_tokens": True},
    }
    return Experiment(
        base=base,
        config=config,
        variants=variants,
        then=Finetune("tag", config=finetuning),
        metric="f1",
        seeds=5,
        tune={"optim.lr": None, "then.optim.lr": None},
    )
