"""Does a vector for each use of a word tell its senses apart, and which layers does a task draw on?

    bertgpt sweep word_senses --workdir runs/word_senses

Each layer of a published encoder is probed on ambiguous words. Then a learnt mix of its frozen layers, as in ELMo, is
trained for tagging, and its weights are reported.
"""

import functools
import itertools
from typing import Any

import jax
import numpy as np

from bertgpt import Experiment, Finetune, Model, Probe, Variant
from bertgpt.batch import Tokens
from bertgpt.config import pick
from bertgpt.data.packing import pad_rows
from bertgpt.inference.vectors import unit
from bertgpt.model.stack import unstack

# The model, and its number of layers.
MODELS = {
    "tiny": ("hf:distilbert/distilbert-base-uncased", 6),
    "base": ("hf:google-bert/bert-base-uncased", 12),
}
# For each word, three sentences with one sense and three with another. A language model wrote and labelled them.
USES = {
    "bank": [
        "She paid the cheque into the bank.",
        "The bank refused him a loan.",
        "Our bank closes early on Fridays.",
        "They fished from the bank all day.",
        "The river burst its bank in March.",
        "Reeds grew along the muddy bank.",
    ],
    "bat": [
        "He swung the bat and missed.",
        "She bought a new bat for the match.",
        "The bat cracked when it hit the ball.",
        "A bat flew out of the cave.",
        "The bat hunts moths at night.",
        "We found a sleeping bat in the attic.",
    ],
    "spring": [
        "The flowers come out in spring.",
        "We will marry next spring.",
        "That spring was cold and wet.",
        "A spring in the mattress broke.",
        "The clock is driven by a steel spring.",
        "Press the lever to release the spring.",
    ],
    "pitcher": [
        "The pitcher threw a fast ball.",
        "Their best pitcher hurt his arm.",
        "The coach replaced the pitcher.",
        "She poured milk from the pitcher.",
        "A glass pitcher stood on the table.",
        "Fill the pitcher with cold water.",
    ],
    "match": [
        "Our team won the match.",
        "The match ended in a draw.",
        "Rain stopped the tennis match.",
        "He struck a match in the dark.",
        "The match burnt her fingers.",
        "Light the candle with a match.",
    ],
    "crane": [
        "A crane lifted the steel beam.",
        "The crane towered over the docks.",
        "He operates a crane on the site.",
        "A crane waded through the marsh.",
        "The crane spread its grey wings.",
        "Each crane lays two eggs.",
    ],
    "seal": [
        "A seal swam beside the boat.",
        "The seal caught a fish.",
        "We saw a young seal on the ice.",
        "He broke the seal on the letter.",
        "The deed bears the royal seal.",
        "A wax seal closed the envelope.",
    ],
    "mouse": [
        "The cat chased a mouse.",
        "A mouse ate the cheese.",
        "The mouse hid in its hole.",
        "Click the icon with the mouse.",
        "My wireless mouse needs a battery.",
        "Plug the mouse into the laptop.",
    ],
}
SENSE_OF_USE = (0, 0, 0, 1, 1, 1)


def senses(layer: int | None, model: Model, trial: Any) -> dict[str, float]:
    """How often a use is nearer to another of its own sense than to one of the other. A tie counts as half.

    With no `layer`, it uses the embedding table, which has one vector for all of a word's uses.
    """
    spec = model.subject.form
    params = unstack(model.params)

    @jax.jit
    def hidden_states(params: Any, tokens: Tokens) -> Any:
        return model.module.bind({"params": params}).run("encoder", tokens, until=layer)

    wins = []
    for word, sentences in USES.items():
        tokens = pad_rows([spec.row(0, ids).ids for ids in spec.encode(sentences)], 0)
        x_BLD = params["embedding"][tokens.ids] if layer is None else hidden_states(params, tokens)
        is_word_BL = tokens.ids == spec.tokenizer.encode(word)[0]
        vectors_BD = unit(np.array(x_BLD)[is_word_BL])
        cosines_BB = (vectors_BD @ vectors_BD.T).round(5)  # Rounding lets equal vectors tie.
        for anchor, same, other in itertools.permutations(range(len(sentences)), 3):
            if SENSE_OF_USE[same] == SENSE_OF_USE[anchor] and SENSE_OF_USE[other] != SENSE_OF_USE[anchor]:
                margin = cosines_BB[anchor, same] - cosines_BB[anchor, other]
                wins.append((np.sign(margin) + 1) / 2)
    return {"accuracy": float(np.mean(wins))}


def _probe(layer: int | None) -> Variant:
    return Variant(then=Probe("senses", functools.partial(senses, layer)))


def get_experiment(size: str = "tiny") -> Experiment:
    model, depth = pick(MODELS, size)
    variants = {"one vector per word": _probe(None)}
    for layer in range(1, depth + 1):
        variants[f"layer {layer}"] = _probe(layer)

    config: dict[str, Any] = {
        "adapter.frozen": True,
        "model.mix_layers": True,
        "eval.every": 10**9,
        "eval.tokens": 1000,
    }
    test_examples = None
    if size == "tiny":
        config |= {"steps": 120, "batch_size": 16, "model.dropout": 0.0}
        test_examples = 500
    variants["layer mix"] = Variant(then=Finetune("tag", limit=test_examples, config=config))

    layer_weights = [f"layer_weight_{layer}" for layer in range(depth + 1)]
    metrics = ("senses/accuracy", "f1", *layer_weights)
    return Experiment(model=model, variants=variants, metric=metrics, seeds=1, verdicts=False)
