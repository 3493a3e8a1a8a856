"""Does the rate matter?"""

from bertgpt import Experiment


def get_experiment():
    return Experiment(base="run", variants={"usual": {}, "slow": {"optim.lr": 1e-4}}, seeds=2)
