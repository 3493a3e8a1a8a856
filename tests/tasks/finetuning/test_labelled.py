"""How labelled examples become rows, and outputs become figures. Nothing here is trained."""

import dataclasses

import jax
import numpy as np
import pytest
import sacrebleu
from helpers import random_model, stories
from scipy import stats

from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.loaders.examples import ExampleLoader, limited
from bertgpt.model.arch import Head
from bertgpt.settings import Settings
from bertgpt.tasks.finetuning import classify, qa, schemes, tag, text2text
from bertgpt.tasks.finetuning.contrastive import Contrastive
from bertgpt.tasks.finetuning.labelled import EvaluatedModel
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.utils import scores

LONG = " ".join(stories(6))


@pytest.fixture
def form(tokenizer):
    def make(recipe="bert", *heads, **framing):
        special = tokenizer.special
        around = TokenTemplate((special.start,), (special.separator,) * (recipe != "gpt"), ends=(special.end,))
        arch = dataclasses.replace(random_model(recipe)[0].arch, context=48)
        return TaskSpec(tokenizer, dataclasses.replace(around, **framing), arch, heads)

    return make


def answering(monkeypatch, task, logits):
    monkeypatch.setattr(type(task), "run", lambda _, subject, rows: [logits(row) for row in rows])


def test_each_word_of_a_long_text_is_tagged_once_and_entities_cross_windows(form, monkeypatch):
    own, task, words = form("bert", Head("tag", 3, "token", labels=("O", "B-X", "I-X"))), tag.Tag(), LONG.split()
    example = Example(tuple(words), [("B-X", "I-X", "I-X", "O", "O")[n % 5] for n in range(len(words))])
    rows = task.rows([example], own)
    assert len(rows) > 5 and max(len(row.ids) for row in rows) == 48
    assert [own.head.labels[int(x)] for row in rows for x in row.labels if x == x] == example.label
    answering(monkeypatch, task, lambda row: 9.0 * np.eye(3)[np.nan_to_num(row.labels).astype(int)])
    assert task.score(EvaluatedModel(own, None, None), [example]).metrics()["f1"] == 1


def test_entities_point_at_their_characters(form, monkeypatch):
    own, text = form("bert", Head("tag", 2, "token", labels=("O", "I-X"))), "  🙂 cat,\n東京 cat cat"
    cat = {own.tokenizer.encode(" cat")[0]}
    answering(monkeypatch, tag.Tag(), lambda row: 9.0 * np.eye(2)[[int(token in cat) for token in row.ids]])
    found, empty = tag.Tag().predict(EvaluatedModel(own, None, None), [Example((text,)), Example(("",))])
    assert [(e["text"], e["start"], e["end"]) for e in found["entities"]] == [("cat", 4, 7), ("cat cat", 12, 19)]
    assert empty == {"entities": []}


def test_entities_follow_conlleval():
    tags = "I-A I-A B-A I-B O B-C E-C S-C I-C".split()
    found = schemes.find(tags).entities(tags)
    assert found == [("A", 0, 1), ("A", 2, 2), ("B", 3, 3), ("C", 5, 6), ("C", 7, 7), ("C", 8, 8)]
    assert schemes.find(["NOUN"]).entities(["NOUN", "NOUN"]) == [("NOUN", 0, 0), ("NOUN", 1, 1)]


@pytest.mark.parametrize("recipe", ["bert", "gpt"])
def test_an_answer_anywhere_in_a_long_context_is_taught_and_found(form, recipe, monkeypatch):
    task, starts = qa.Qa(), [n + 1 for n, c in enumerate(LONG[:-30]) if c == " "][::3]
    examples = [Example(("Who?", LONG), qa.Answers([" ".join(LONG[n:].split()[:2])], n)) for n in starts]
    examples.append(Example(("Who?", LONG), qa.Answers([])))
    own = dataclasses.replace(form(recipe), framing=task.framed(form(recipe), examples))
    assert own.framing.abstains and len(task.rows(examples[:1], own)) > 5

    def oracle(row):
        logits = np.zeros((2, len(row.ids)))
        logits[[0, 1], row.labels] = 5 if row.labels[0] == qa._nowhere(row, own) else 9
        return logits

    answering(monkeypatch, task, oracle)
    found = task.score(EvaluatedModel(own, None, None), examples)
    assert found.metrics()["exact_match"] == 1
    assert [one["start"] for one in found.predictions] == [*starts, 0]
    assert all(LONG[one["start"] : one["end"]] == one["answer"] for one in found.predictions)


def test_an_answer_that_no_window_holds_gets_its_own_and_a_missing_one_is_counted(form, capsys):
    answer = LONG[LONG.index(" The", 60) + 1 :][:60].strip()
    examples = [Example(("Who?", LONG), qa._locate(LONG, "", text), "line 7") for text in (answer, "zebra")]
    rows = qa.Qa(overlap=0).rows(examples, own := form())
    taught = [own.tokenizer.decode(row.ids[row.labels[0] : row.labels[1] + 1]) for row in rows if row.labels[0]]
    assert len(taught) == 1 and answer in taught[0] and "dropped 1 of 2 questions" in capsys.readouterr().err


def test_a_decoder_is_scored_on_the_answer_alone_and_cuts_keep_the_template(form, capsys):
    own, task = form("gpt"), text2text.Text2Text(r"Say {text}\nSo:")
    rows = task.rows([Example((text,), ["The cat"], "line 3") for text in ("The dog", LONG)], own)
    batch, decode = task.collate(rows, own, 4), own.tokenizer.decode
    at, labels, weights = batch.targets["tokens"]
    for row in range(2):
        assert decode(labels[row][weights[row] > 0], specials=True) == " The cat</s>"
        assert decode(batch.decoder.ids[row, : at[row, 0] + 1]).endswith("\nSo:")
    assert len(rows[1].ids) == 48 and not weights[2:].any() and "cut 1 of 2 examples" in capsys.readouterr().err


def test_a_pair_loses_tokens_from_its_longer_text_and_has_two_types(form):
    own = form()
    (row,) = own.cut_rows([Example((LONG, "The cat"))])
    tokens = classify.Classify().inputs([row], own).encoder
    assert len(row.ids) == 48 and own.tokenizer.decode(tokens.ids[tokens.types > 0], specials=True) == "The cat<sep>"


def test_an_epoch_has_every_example_once_in_batches_of_like_length(form):
    texts = stories(150)
    own = form("bert", Head("classify", 1), window=512)
    examples = [Example((text,), float(n)) for n, text in enumerate(texts)]

    def epoch(number, seed=0):
        batches = ExampleLoader(examples, classify.Regress(), own, Settings(batch_size=8, seed=seed))
        return [batches.at(19 * number + step).batch for step in range(19)]

    def order(batches):
        return [n for batch in batches for target in batch.targets.values() for n in target.labels[target.weights > 0]]

    assert sorted(order(epoch(1))) == list(range(150)) and order(epoch(1)) == order(epoch(1))
    assert order(epoch(0)) != order(epoch(1)) != order(epoch(1, seed=1))
    assert np.mean([batch.encoder.segments.mean() for batch in epoch(0)]) > 0.7
    few, more = (limited(examples, Settings(data=dataclasses.replace(Settings().data, limit=n))) for n in (5, 20))
    assert len(few) == 5 and set(few) < set(more)


def test_neither_padding_rows_nor_repeats_are_negatives(form):
    (model, params), own, task = (
        random_model("modern_bert", vocab_size=440),
        form("modern_bert"),
        Contrastive(temperature=1),
    )

    @jax.jit
    def loss(batch):
        bound = model.bind({"params": params})
        return task.loss(bound, bound(batch), batch)["pairs"]

    def total(pairs, size):
        return float(loss(task.collate(task.rows([Example(pair) for pair in pairs], own), own, size)))

    pairs = [("cat", "purrs"), ("dog", "barks")]
    assert total(pairs, 2) == pytest.approx(total(pairs, 4)) and total(pairs, 2) > 0.5
    assert total([("cat", "purrs"), ("dog", "purrs")], 2) == 0


def test_figures_agree_with_other_implementations():
    texts, references = (
        ["the cat sat on the mat today", "a dog ran"],
        ["the cat sat on a mat today", "a big dog ran off"],
    )
    found = text2text.overlap_scores([Example(("",), [r]) for r in references], [{"text": t} for t in texts]).metrics()
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score)
    assert found["rouge_l"] == pytest.approx((6 / 7 + 6 / 8) / 2)
    assert qa._compare("The Eiffel tower!", "eiffel Tower") == (1, 1) and qa._compare("in Paris", "Paris") == (0, 2 / 3)

    true, given = np.random.default_rng(0).integers(2, size=(2, 400))
    given[:200] = true[:200]
    scored = scores.classification([], true, np.log(0.1 + 0.8 * np.eye(2)[given]))
    found, exact = scored.metrics(), stats.binomtest(int((true == given).sum()), 400).proportion_ci()
    assert found["matthews"] == pytest.approx(stats.pearsonr(true, given).statistic)
    assert found["f1_binary"] == pytest.approx(2 * (true & given).sum() / (true + given).sum())
    assert scored.intervals()["accuracy"] == pytest.approx(list(exact), abs=0.01)


@pytest.mark.parametrize(
    "text, reference, expected",
    [
        ("दिन", "दान", 0),
        ("दिन", "दिन", 1),
        ("अच्छा दिन", "बुरा दिन", 0.5),
        ("cafe\u0301 noir", "Café noir.", 1),
        ("猫が好き", "犬が好き", 0.75),
    ],
)
def test_rouge_keeps_a_word_with_its_marks(text, reference, expected):
    assert text2text.rouge_l(text, reference) == pytest.approx(expected)
