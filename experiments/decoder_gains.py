"""Do rotary positions, Muon, a larger model and a longer run each lower a tuned GPT's loss?

    bertgpt sweep decoder_gains --until 0.01 --workdir runs/decoder_gains

Each variant changes one thing, and has its own best rate. All but the longer run read the same tokens.
"""

from bertgpt import Experiment, Variant
from bertgpt.config import pick
from bertgpt.study.scales import NARROW_RUN

# The recipe, the keys of every variant, and the layers, width and heads of the larger model.
SIZES = {
    "tiny": ("gpt:d2", NARROW_RUN | {"steps": 300}, (3, 96, 3)),
    "base": ("gpt:d12", {"batch_size": 256, "steps": 5000}, (18, 1152, 18)),
}


def get_experiment(size: str = "tiny") -> Experiment:
    base, config, (layers, width, heads) = pick(SIZES, size)
    variants = {
        "GPT": Variant(),
        "rotary positions": Variant({"model.positions": "rotary"}),
        "Muon": Variant({"optim.name": "muon"}),
        "deeper and wider": Variant({"model.decoder_layers": layers, "model.width": width, "model.heads": heads}),
        "four times longer": Variant(length=4),
    }
    return Experiment(base=base, config=config, variants=variants, tune={"optim.lr": None})
