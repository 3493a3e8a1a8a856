"""At equal FLOPs, which family fine-tunes best: BERT, GPT, T5 or BART?

bertgpt sweep families --workdir runs/families

Each family comes with its recipe, so this compares blocks and optimizer settings along with objectives.
"""

from bertgpt import Experiment, Variant
from bertgpt.study.scales import scale


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    bases = {
        "BERT": f"modern_bert:{at.encoder}",
        "GPT": f"modern_gpt:{at.decoder}",
        "T5": f"t5:{at.encoder}",
        "BART": f"bart:{at.encoder}",
    }
    return Experiment(
        config={"tokenizer.vocab_size": 32_768} | at.config,
        variants={name: Variant(at.masked if name == "BERT" else {}, base) for name, base in bases.items()},
        equal="flops",
        then=(at.finetune("classify"), at.finetune("tag")),
        metric=("classify/accuracy", "tag/f1"),
    )
