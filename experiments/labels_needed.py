"""With few labels, which does best: fine-tuning, LoRA or prompting?

bertgpt sweep labels_needed --workdir runs/labels_needed
    bertgpt report runs/labels_needed --plot labels.png --x labels --by method
"""

import itertools

from bertgpt import Evaluate, Experiment, Finetune, Variant
from bertgpt.config import pick

# The model; the numbers of labels to train on; the examples that are scored; seeds.
SIZES = {
    "tiny": ("hf:distilbert/distilbert-base-uncased", (32, 512), 200, 1),
    "base": ("hf:openai-community/gpt2-xl", (32, 128, 512, 2048, 8192), None, 3),
}


def get_experiment(size: str = "tiny") -> Experiment:
    model, counts, scored, seeds = pick(SIZES, size)
    prompt = {"template": "{text} It was [MASK].", "label_words": "terrible,great", "limit": scored}
    variants = {}
    for shots in (0, 4, 32):
        asked = Evaluate("classify", options=prompt | {"shots": shots})
        variants[f"{shots} shots"] = Variant(then=asked, tags={"method": "prompting", "labels": shots})
    for (method, rank), count in itertools.product((("fine-tuning", 0), ("LoRA", 8)), counts):
        config = {"data.limit": count, "adapter.rank": rank, "eval.every": 10**9, "eval.tokens": 1000}
        config |= {"batch_size": 16, "steps": max(16, count // 16)} if size == "tiny" else {}
        variants[f"{method}, {count} labels"] = Variant(
            then=Finetune("classify", limit=scored, config=config),
            against=f"fine-tuning, {count} labels" if rank else None,
            tags={"method": method, "labels": count},
        )
    return Experiment(model=model, variants=variants, metric="accuracy", seeds=seeds)
