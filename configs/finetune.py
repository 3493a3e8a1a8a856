"""Fine-tuning. Its size is the task: classify, regress, tag, qa, text2text, contrastive, causal or masked.

    bertgpt finetune hf:google-bert/bert-base-uncased --task classify --train reviews.csv --workdir runs/reviews

That command fills in `init` and the data, and fits `optim.lr` and `seq_len` to the model. These suit BERT-base.
"""

from ml_collections import ConfigDict

from bertgpt import tasks
from bertgpt.config import defaults, pick

# Rows per step, and the longest row. Rows of labelled examples are padded only to the next of a few lengths.
SIZES = {
    "classify": (32, 512),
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
    config.eval.update(every=None, best=tasks.LABELLED[size].metrics[0] if size in tasks.LABELLED else "loss")
    config.log.every = 50
    return config
