"""Does a vector for each use of a word tell its senses apart, and which layers does a task draw on?

bertgpt sweep word_senses --workdir runs/word_senses
"""

import functools
import itertools
from typing import Any

import jax
import numpy as np

from bertgpt import Experiment, Finetune, Model, Probe, Variant
from bertgpt.config import pick
from bertgpt.data.packing import pad_rows
from bertgpt.inference.vectors import unit
from bertgpt.model.stack import unstack

MODELS = {"tiny": ("hf:distilbert/distilbert-base-uncased", 6), "base": ("hf:google-bert/bert-base-uncased", 12)}
# For each word, three uses of one sense and then three of another. A language model wrote and labelled them.
USES = {
    "bank": "She paid the cheque into the bank.|The bank refused him a loan.|Our bank closes early on Fridays.|"
    "They fished from the bank all day.|The river burst its bank in March.|Reeds grew along the muddy bank.",
    "bat": "He swung the bat and missed.|She bought a new bat for the match.|The bat cracked when it hit the ball.|"
    "A bat flew out of the cave.|The bat hunts moths at night.|We found a sleeping bat in the attic.",
    "spring": "The flowers come out in spring.|We will marry next spring.|That spring was cold and wet.|"
    "A spring in the mattress broke.|The clock is driven by a steel spring.|Press the lever to release the spring.",
    "pitcher": "The pitcher threw a fast ball.|Their best pitcher hurt his arm.|The coach replaced the pitcher.|"
    "She poured milk from the pitcher.|A glass pitcher stood on the table.|Fill the pitcher with cold water.",
    "match": "Our team won the match.|The match ended in a draw.|Rain stopped the tennis match.|"
    "He struck a match in the dark.|The match burnt her fingers.|Light the candle with a match.",
    "crane": "A crane lifted the steel beam.|The crane towered over the docks.|He operates a crane on the site.|"
    "A crane waded through the marsh.|The crane spread its grey wings.|Each crane lays two eggs.",
    "seal": "A seal swam beside the boat.|The seal caught a fish.|We saw a young seal on the ice.|"
    "He broke the seal on the letter.|The deed bears the royal seal.|A wax seal closed the envelope.",
    "mouse": "The cat chased a mouse.|A mouse ate the cheese.|The mouse hid in its hole.|"
    "Click the icon with the mouse.|My wireless mouse needs a battery.|Plug the mouse into the laptop.",
}


def senses(layer: int | None, model: Model, trial: Any) -> dict[str, float]:
    """How often a use is nearer to one of its own sense than to one of the other. A tie counts as half."""
    form, wins = model.subject.form, []
    params, run = (
        unstack(model.params),
        jax.jit(lambda p, t: model.module.bind({"params": p}).run("encoder", t, until=layer)),
    )
    for word, uses in USES.items():
        tokens = pad_rows([form.row(0, ids).ids for ids in form.encode(uses.split("|"))], 0)
        at = tokens.ids == form.tokenizer.encode(word)[0]
        x = unit(np.array(params["embedding"][tokens.ids] if layer is None else run(params, tokens))[at])
        cosines = (x @ x.T).round(5)
        triples = ((a, b, c) for a, b, c in itertools.permutations(range(6), 3) if a // 3 == b // 3 != c // 3)
        wins += [(np.sign(cosines[a, b] - cosines[a, c]) + 1) / 2 for a, b, c in triples]
    return {"accuracy": float(np.mean(wins))}


def get_experiment(size: str = "tiny") -> Experiment:
    model, depth = pick(MODELS, size)
    layers = {"one vector per word": None} | {f"layer {layer}": layer for layer in range(1, depth + 1)}
    variants = {name: Variant(then=Probe("senses", functools.partial(senses, layer))) for name, layer in layers.items()}
    mixing: dict[str, Any] = {
        "adapter.frozen": True,
        "model.mix_layers": True,
        "eval.every": 10**9,
        "eval.tokens": 1000,
    }
    mixing |= {"steps": 120, "batch_size": 16, "model.dropout": 0.0} if size == "tiny" else {}
    variants["layer mix"] = Variant(then=Finetune("tag", limit=500 if size == "tiny" else None, config=mixing))
    weights = [f"layer_weight_{layer}" for layer in range(depth + 1)]
    return Experiment(
        model=model, variants=variants, metric=("senses/accuracy", "f1", *weights), seeds=1, verdicts=False
    )
