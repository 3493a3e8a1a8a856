"""Fine-tuning of a pretrained model on labelled examples, or on more text.

    bertgpt finetune hf:google-bert/bert-base-uncased --task classify --train reviews.csv --workdir runs/reviews

That command starts from this config. It fills in `init` and the data, and fits `optim.lr` and `seq_len` to the model;
the values here suit BERT-base. This recipe has no `tiny`: its size is the task's name, as in `finetune:tag`.
docs/adapting.md describes the tasks.
"""

from ml_collections import ConfigDict

from bertgpt import tasks
from bertgpt.config import defaults, pick

# Batch size, and the longest row in tokens. A batch of labelled examples is padded only to the next of a few lengths.
SIZES = {
    "classify": (32, 512),
    "multilabel": (32, 512),
    "regress": (32, 512),
    "tag": (32, 512),
    "qa": (16, 384),
    "text2text": (16, 512),
    "contrastive": (64, 256),
    "causal": (8, 512),
    "masked": (16, 256),
}


def get_config(size: str = "classify") -> ConfigDict:
    batch_size, seq_len = pick(SIZES, size)
    config = defaults(size)
    config.update(steps=None, batch_size=batch_size, seq_len=seq_len)
    config.model.dropout = 0.1
    config.data.held_out = 0.1
    config.optim.update(lr=5e-5, schedule="linear", warmup=0.1, weight_decay=0.01, beta2=0.999)
    config.log.every = 50

    main_metric = tasks.LABELLED[size].metrics[0] if size in tasks.LABELLED else "loss"
    config.eval.update(every=None, best=main_metric)
    return config
