"""With few labels, which does best: fine-tuning, LoRA or prompting?

    bertgpt sweep labels_needed --workdir runs/labels_needed
    bertgpt report runs/labels_needed --plot labels.png --x labels --by method

Nothing is pretrained: every variant starts from one published model, and classifies sentiment.
"""

from bertgpt import Evaluate, Experiment, Finetune, Variant
from bertgpt.config import pick

# The model; the numbers of labels to train on; how many test examples are scored (None is all); seeds.
SIZES = {
    "tiny": ("hf:distilbert/distilbert-base-uncased", (32, 512), 200, 1),
    "base": ("hf:openai-community/gpt2-xl", (32, 128, 512, 2048, 8192), None, 3),
}
SHOTS = (0, 4, 32)
LORA_RANKS = {"fine-tuning": 0, "LoRA": 8}  # Rank 0 trains the whole model.


def get_experiment(size: str = "tiny") -> Experiment:
    model, label_counts, test_examples, seeds = pick(SIZES, size)
    variants = {}

    prompt = {"template": "{text} It was [MASK].", "label_words": "terrible,great", "limit": test_examples}
    for shots in SHOTS:
        evaluation = Evaluate("classify", options=prompt | {"shots": shots})
        variants[f"{shots} shots"] = Variant(then=evaluation, tags={"method": "prompting", "labels": shots})

    for method, rank in LORA_RANKS.items():
        for count in label_counts:
            # Validating only at the end keeps the scored data from choosing a checkpoint.
            config = {"data.limit": count, "adapter.rank": rank, "eval.every": 10**9, "eval.tokens": 1000}
            if size == "tiny":
                config |= {"batch_size": 16, "steps": max(16, count // 16)}
            variants[f"{method}, {count} labels"] = Variant(
                then=Finetune("classify", limit=test_examples, config=config),
                against=f"fine-tuning, {count} labels" if method == "LoRA" else None,
                tags={"method": method, "labels": count},
            )
    return Experiment(model=model, variants=variants, metric="accuracy", seeds=seeds)
