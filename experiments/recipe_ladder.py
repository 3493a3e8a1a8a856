"""How much compute do modern_gpt and speedrun save over GPT-2's block, and does the saving last as models grow?

    bertgpt sweep recipe_ladder --config.data.train=corpus/ --workdir runs/recipe_ladder

Each recipe's rate is tuned at the smallest size. `tiny` reads up to 5 million tokens, and `base` runs along the dial.
"""

from typing import Any

from bertgpt import Experiment, Variant
from bertgpt.config import pick

HEAD_SIZE = 32


def _size(layers: int, width: int, tokens: int) -> dict[str, Any]:
    return {"model.decoder_layers": layers, "model.width": width, "model.heads": width // HEAD_SIZE, "tokens": tokens}


# The sizes, and the keys of every run.
LADDERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "tiny": (
        {"2x32": _size(2, 32, 2_048_000), "2x64": _size(2, 64, 3_276_800), "3x96": _size(3, 96, 4_915_200)},
        {"tokenizer.vocab_size": 2048, "eval.tokens": 250_000, "eval.every": 100_000},
    ),
    "base": (["d6", "d8", "d12", "d16"], {}),
}


def get_experiment(size: str = "tiny") -> Experiment:
    ladder, config = pick(LADDERS, size)
    variants = {recipe: Variant(base=f"{recipe}:d2") for recipe in ("gpt", "modern_gpt", "speedrun")}
    return Experiment(
        variants=variants, config=config, ladder=ladder, budgets=(0.25, 0.5, 1), tune={"optim.lr": None}, seeds=1
    )
