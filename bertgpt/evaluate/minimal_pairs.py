"""Minimal pairs, as in BLiMP: does the model find the grammatical sentence likelier than the ungrammatical one?"""

import itertools

import numpy as np

from bertgpt.data.tables import columns
from bertgpt.data.tables.columns import Columns
from bertgpt.evaluate.options import Options
from bertgpt.pretrained import Model
from bertgpt.utils import scores

_COLUMN_PAIRS = [
    ("sentence_good", "sentence_bad"),
    ("good", "bad"),
    ("grammatical", "ungrammatical"),
    ("correct", "incorrect"),
]


def score(model: Model, options: Options) -> scores.Scores:
    """A pair counts as correct if its good sentence is strictly the likelier."""
    table = options.wanted.open(also=list(itertools.chain.from_iterable(_COLUMN_PAIRS)))
    good_column, bad_column = _choose_columns(table)
    rows = list(table.rows({"good": [good_column], "bad": [bad_column]}))[: options.limit]

    texts = []  # Each good sentence, then its bad one.
    for where, cells in rows:
        texts += [columns.as_text(cell, where).strip() for cell in cells]
    log_p = np.array([result["log_probability"] for result in model.score(texts)]).reshape(-1, 2)

    records = [
        {"good": good, "bad": bad, "log_probabilities": pair}
        for good, bad, pair in zip(texts[::2], texts[1::2], log_p.tolist(), strict=True)
    ]
    good_log_p, bad_log_p = log_p.T
    return scores.means(records, accuracy=good_log_p > bad_log_p)


def _choose_columns(table: Columns) -> list[str]:
    """The good and the bad column: those that `--text` names, a pair with usual names, or else the two of text."""
    if not table.wanted.text:
        for good_name, bad_name in _COLUMN_PAIRS:
            good_column = table.named(good_name)
            bad_column = table.named(bad_name)
            if good_column and bad_column:
                return [good_column, bad_column]
    return table.texts(but=(), counts=(2,))
