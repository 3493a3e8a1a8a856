"""Can BERT write from left to right, by filling one mask at the end again and again?

    bertgpt sweep bert_as_generator --workdir runs/bert_as_generator

A GPT and a BERT are trained at equal FLOPs. Each then predicts held-out text token by token, and writes a sample.
"""

import itertools
from typing import Any

import jax
import numpy as np

from bertgpt import Batch, Experiment, Model, Probe, Variant
from bertgpt.data.packing import pad_rows
from bertgpt.inference.scoring import Case
from bertgpt.study.scales import scale

PASSAGES = 64
PASSAGE_TOKENS = 32
PROMPT = "The city is"
SAMPLE_TOKENS = 24
TEMPERATURE = 0.7


def _next_token_case(model: Model, ids: list[int], label: int) -> Case:
    """Asks for the token after `ids`. A decoder predicts it at the last token, and an encoder at a mask added there."""
    row = [*model.framing.prefix, *ids]
    if model.arch.encoder_layers:
        row.append(model.subject.form.tokenizer.special.mask)
    predicting_position = len(row) - 1
    return Case(([*row, *model.framing.suffix],), [predicting_position], [label])


def _sample(model: Model, seed: int) -> str:
    """Continues the prompt, one token at a time."""
    tokenizer = model.subject.form.tokenizer
    is_text = tokenizer.byte_lengths > 0  # Special tokens have no bytes.
    rng = np.random.default_rng(seed)
    apply = jax.jit(model.apply)
    ids = tokenizer.encode(PROMPT)
    for _ in range(SAMPLE_TOKENS):
        case = _next_token_case(model, ids, label=0)
        tokens = pad_rows(case.rows, 0)
        batch = Batch(encoder=tokens) if model.arch.encoder_layers else Batch(decoder=tokens)
        logits_BLV = np.array(apply(model.params, batch))
        logits_V = logits_BLV[0, case.at[0], : tokenizer.vocab_size]
        # The Gumbel-max trick: the argmax of these is a sample from the softmax.
        noisy_logits_V = logits_V / TEMPERATURE + rng.gumbel(size=len(logits_V))
        ids.append(int(np.argmax(np.where(is_text, noisy_logits_V, -np.inf))))
    return tokenizer.decode(ids)


def left_to_right(model: Model, trial: Any) -> dict[str, float | str]:
    """The loss and accuracy on each token given only those before it, and a sample."""
    tokenizer = model.subject.form.tokenizer
    cases = []
    for text in itertools.islice(trial.held_out(), PASSAGES):
        ids = tokenizer.encode(text)[:PASSAGE_TOKENS]
        for position, token in enumerate(ids):
            cases.append([_next_token_case(model, ids[:position], token)])
    log_p, is_likeliest = model.judge.totals(cases)
    return {"loss": -log_p.mean(), "accuracy": is_likeliest.mean(), "sample": _sample(model, trial.seed)}


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    return Experiment(
        config=setup.config,
        variants={
            "GPT": Variant(base=f"modern_gpt:{setup.decoder}"),
            "BERT": Variant(setup.masked, base=f"modern_bert:{setup.encoder}"),
        },
        equal="flops",
        then=Probe("next_token", left_to_right),
        metric=("next_token/loss", "next_token/accuracy"),
        seeds=1,
        verdicts=False,
    )
