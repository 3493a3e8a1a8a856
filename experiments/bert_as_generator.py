"""Can BERT write from left to right, by filling one mask at the end again and again?

bertgpt sweep bert_as_generator --workdir runs/bert_as_generator
"""

import itertools
from typing import Any

import jax
import numpy as np

from bertgpt import Batch, Experiment, Model, Probe, Variant
from bertgpt.data.packing import pad_rows
from bertgpt.inference.scoring import Case
from bertgpt.study.scales import scale

PASSAGES, LENGTH, PROMPT = 64, 32, "The city is"


def _next(model: Model, ids: list[int], label: int) -> Case:
    """An encoder gets a mask after the text so far."""
    mask = [model.subject.form.tokenizer.special.mask] * bool(model.arch.encoder_layers)
    row = [*model.framing.prefix, *ids, *mask]
    return Case(([*row, *model.framing.suffix],), [len(row) - 1], [label])


def left_to_right(model: Model, trial: Any) -> dict[str, float | str]:
    """The loss of each token given only those before it, and a sample."""
    tokenizer = model.subject.form.tokenizer
    passages = [tokenizer.encode(text)[:LENGTH] for text in itertools.islice(trial.held_out(), PASSAGES)]
    log_p, likeliest = model.judge.totals(
        [[_next(model, ids[:n], ids[n])] for ids in passages for n in range(len(ids))]
    )

    ids, draw = tokenizer.encode(PROMPT), np.random.default_rng(trial.seed)
    apply = jax.jit(model.apply)
    for _ in range(24):
        (row,), at, _ = _next(model, ids, 0)
        batch = Batch(pad_rows([row], 0)) if model.arch.encoder_layers else Batch(decoder=pad_rows([row], 0))
        logits = np.array(apply(model.params, batch))[0, at[0], : tokenizer.vocab_size]
        ids.append(
            int(np.argmax(np.where(tokenizer.byte_lengths, logits / 0.7 + draw.gumbel(size=len(logits)), -np.inf)))
        )
    return {"loss": -log_p.mean(), "accuracy": likeliest.mean(), "sample": tokenizer.decode(ids)}


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    return Experiment(
        config=at.config,
        variants={
            "GPT": Variant(base=f"modern_gpt:{at.decoder}"),
            "BERT": Variant(at.masked, base=f"modern_bert:{at.encoder}"),
        },
        equal="flops",
        then=Probe("next_token", left_to_right),
        metric=("next_token/loss", "next_token/accuracy"),
        seeds=1,
        verdicts=False,
    )
