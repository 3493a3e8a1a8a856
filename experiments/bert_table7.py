"""Which of a frozen BERT's layers make the best features for tagging? (Devlin et al. 2019, Table 7)

    bertgpt sweep bert_table7 --then.train=train.conll --then.valid=dev.conll --workdir runs/bert_table7

The published column is F1 on CoNLL-2003. The paper put a two-layer BiLSTM on the features. Our head is linear, so
expect lower scores, above all for the embeddings, which see no context. Nothing is pretrained.
"""

from bertgpt import Experiment, Finetune, Variant
from bertgpt.config import pick

MODELS = {
    "tiny": "hf:distilbert/distilbert-base-cased",
    "small": "hf:google-bert/bert-base-cased",
    "base": "hf:google-bert/bert-base-cased",
}
EXAMPLES = {"tiny": 2000, "small": 5000, "base": None}
LAST_FOUR = [-4, -3, -2, -1]
FROZEN = {"adapter.frozen": True, "model.dropout": 0.0}


def frozen(layers: list[int], published: float, concatenate: bool = False) -> Variant:
    keys = FROZEN | {"model.feature_layers": layers, "model.concatenate_features": concatenate}
    return Variant(keys, published=published)


def get_experiment(size: str = "tiny") -> Experiment:
    variants = {
        "last four, summed": frozen(LAST_FOUR, 95.9),
        "fine-tuned": Variant(published=96.4),
        "embeddings": frozen([0], 91.0),
        "last layer": frozen([-1], 94.9),
        "second-last layer": frozen([-2], 95.6),
        "last four, concatenated": frozen(LAST_FOUR, 96.1, concatenate=True),
        "all, weighted": Variant(FROZEN | {"model.mix_layers": True}, published=95.5),
    }
    return Experiment(
        model=pick(MODELS, size),
        variants=variants,
        then=Finetune("tag", config={"eval.every": 10**9, "epochs": 3, "data.limit": EXAMPLES[size]}),
        metric="tag/f1",
        tune={"then.optim.lr": None},
    )
