"""At equal FLOPs, which family fine-tunes best: BERT, GPT, T5 or BART?

    bertgpt sweep families --workdir runs/families

Each family comes with its recipe, so this compares blocks and optimizer settings along with objectives.
"""

from bertgpt import Experiment, Variant, dial
from bertgpt.study.scales import scale


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    shared = {} if dial.depth(size) else {"tokenizer.vocab_size": 32_768}  # The dial has one vocabulary already.
    return Experiment(
        config=shared | setup.config,
        variants={
            "BERT": Variant(setup.masked, base=f"modern_bert:{setup.encoder}"),
            "GPT": Variant(base=f"modern_gpt:{setup.decoder}"),
            "T5": Variant(base=f"t5:{setup.encoder}"),
            "BART": Variant(base=f"bart:{setup.encoder}"),
        },
        equal="flops",
        then=(setup.finetune("classify"), setup.finetune("tag")),
        metric=("classify/accuracy", "tag/f1"),
    )
