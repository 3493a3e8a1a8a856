"""For tagging, does masked pretraining beat none, left-to-right pretraining and ELECTRA's?

    bertgpt sweep encoder_objectives --then.train=train.conll --then.valid=dev.conll --workdir runs/encoder_objectives

All have the same block, and their own best rates for pretraining and for fine-tuning. As in the papers, ELECTRA gets
the masked model's FLOPs, with its generator's counted, and the left-to-right model gets its steps.
"""

from bertgpt import Experiment, Finetune, Variant
from bertgpt.config import pick
from bertgpt.study import tables
from bertgpt.study.scales import NARROW_RUN, SHORT_FINETUNING

# The layers, the steps, more keys for pretraining, and those for fine-tuning.
SIZES = {
    "tiny": (2, 1000, NARROW_RUN, SHORT_FINETUNING),
    "base": (12, 20_000, {"batch_size": 256}, {"eval.every": 10**9}),
}
UNTRAINED = {"steps": 1, "optim.lr": 1e-30, "optim.warmup": 0}
ELECTRA = {"task.name": "electra", "model.generator_share": 0.25, "model.token_head": False, "model.pooler": "gelu"}


def get_experiment(size: str = "tiny") -> Experiment:
    layers, steps, config, finetuning = pick(SIZES, size)
    tune_finetuning = {"then.optim.lr": None}
    variants = {
        "masked": Variant(),
        "no pretraining": Variant(UNTRAINED, tune=tune_finetuning),
        "left to right": Variant({"task.name": "causal", "steps": steps, **tables.as_decoder(layers)}),
        "ELECTRA": Variant(ELECTRA),
    }
    return Experiment(
        base=f"modern_bert:d{layers}",
        config=config | {"steps": steps},
        variants=variants,
        equal="flops",
        then=Finetune("tag", config=finetuning),
        metric="f1",
        seeds=6,
        tune={"optim.lr": None, **tune_finetuning},
    )
