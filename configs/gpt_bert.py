"""GPT-BERT: one decoder that both generates and fills gaps, trained on causal rows and masked ones.

    bertgpt train --config gpt_bert --workdir runs/gpt_bert
    bertgpt train --config gpt_bert:d12 --config.data.train=corpus/ --workdir runs/gpt_bert-d12

The first command trains `tiny` on the built-in text, in minutes on a laptop. The objective is the paper's. The block,
the sizes and the optimizer are those of `modern_gpt`, so that the two differ in nothing else.
"""

from ml_collections import ConfigDict

import bertgpt
from bertgpt.config import with_task

USUAL_STEPS = 2500  # About what the dial gives a run.


def get_config(size: str = "tiny") -> ConfigDict:
    config = with_task(bertgpt.get_config(f"modern_gpt:{size}"), "hybrid")
    config.model.bidirectional = "rows"
    config.task.anneal_steps = config.steps or USUAL_STEPS
    return config
