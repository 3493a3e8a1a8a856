"""With few labels, which does best: fine-tuning, LoRA or prompting?

bertgpt sweep labels_needed --workdir runs/labels_needed
"""

from bertgpt import Evaluate, Experiment, Finetune, Variant
from bertgpt.config import pick

# The model; the numbers of labels to train on; the examples that are scored; seeds.
SIZES = {
    "tiny": ("hf:distilbert/distilgpt2", (32, 512), 200, 1),
    "base": ("hf:openai-community/gpt2-xl", (32, 128, 512, 2048, 8192), None, 3),
}


def get_experiment(size: str = "tiny") -> Experiment:
    model, counts, scored, seeds = pick(SIZES, size)
    prompt = {"template": "Review: {text}\nSentiment:", "label_words": "negative,positive", "limit": scored}
    variants = {
        f"{shots} shots": Variant(then=Evaluate("classify", options=prompt | {"shots": shots})) for shots in (0, 4, 32)
    }
    for method, rank in (("fine-tuning", 0), ("LoRA", 8)):
        for count in counts:
            config = {"data.limit": count, "adapter.rank": rank, "eval.every": 10**9, "eval.tokens": 1000}
            config |= {"batch_size": 16, "steps": max(16, count // 16)} if size == "tiny" else {}
            step, rival = (
                Finetune("classify", limit=scored, config=config),
                f"fine-tuning, {count} labels" if rank else None,
            )
            variants[f"{method}, {count} labels"] = Variant(then=step, against=rival)
    return Experiment(model=model, variants=variants, metric="accuracy", seeds=seeds)
