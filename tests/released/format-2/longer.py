"""Does a longer fine-tuning help?"""

from bertgpt import Experiment, Finetune, Metric


def get_experiment():
    return Experiment(
        model="run",
        variants={"short": {"then.steps": 2}, "long": {"then.steps": 4}},
        then=Finetune("classify", train="pets.csv", config={"batch_size": 8}),
        metric=Metric("classify/loss", lower_is_better=True, low=0),
        tune={"then.optim.lr": [1e-3, 1e-2]},
        seeds=2,
    )
