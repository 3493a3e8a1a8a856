import jax
import numpy as np
import pytest
from helpers import make_job, stories

from bertgpt.loaders import text as batches


def masked(job, rows=400, step=0):
    """The rows as shown, the rows as written, and where the targets are."""
    batch = job.data.loader.at(step, np.arange(rows)).batch
    shown, target = batch.encoder.ids, batch.targets["tokens"]
    row, slot = np.nonzero(target.weights)
    written, chosen = shown.copy(), np.zeros(shown.shape, bool)
    written[row, target.at[row, slot]], chosen[row, target.at[row, slot]] = target.labels[row, slot], True
    return batch, written, chosen


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("book") / "book.txt"
    path.write_text(" ".join(stories(1500)))
    return path


@pytest.mark.parametrize("recipe", ["bert", "roberta"])
def test_a_full_row_of_512_has_76_predictions_mixed_80_10_10(book, recipe):
    job = make_job(recipe, book, seq_len=512)
    batch, written, chosen = masked(job)
    full = (batch.encoder.segments > 0).all(1)
    assert full.mean() > 0.9 and (chosen[full].sum(1) == 76).all()
    shown = batch.encoder.ids[chosen]
    assert (shown == job.data.tokenizer.special.mask).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == written[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert job.data.tokenizer.byte_lengths[written[chosen]].all()
    assert job.data.tokenizer.byte_lengths[shown[shown != job.data.tokenizer.special.mask]].all()


@pytest.mark.parametrize("whole_word", [False, True])
def test_there_is_never_less_than_one_prediction(text, whole_word):
    _, _, chosen = masked(make_job("roberta", text, task__mask_rate=0.001, task__whole_word=whole_word))
    assert (chosen.sum(1) == 1).all()


def test_the_mix_can_be_set(text):
    job = make_job("roberta", text, task__mix="100,0,0", task__mask_rate=1)
    batch, written, _ = masked(job)
    assert (
        (batch.encoder.ids == job.data.tokenizer.special.mask) == (job.data.tokenizer.byte_lengths[written] > 0)
    ).all()


def test_whole_words_are_chosen_together(text):
    job = make_job("roberta", text, task__whole_word=True, seq_len=64)
    _, written, chosen = masked(job)
    inside = ~job.data.tokenizer.word_starts(written)[:, 1:]
    assert (chosen[:, 1:] & inside).sum() > 400
    assert (chosen[:, 1:] == chosen[:, :-1])[inside].all()
    assert chosen.sum(1).mean() == pytest.approx(9, abs=0.1)


@pytest.mark.parametrize("recipe", ["bert", "roberta"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_static_masks_come_round_again_and_dynamic_ones_do_not(text, recipe, dynamic):
    (windows,) = make_job(recipe, text).data.loader.counts
    job = make_job(recipe, text, task__dynamic=dynamic, batch_size=windows)
    first, second = ({row.tobytes() for row in job.data.loader.at(step).batch.encoder.ids} for step in (0, 1))
    assert len(first & second) < 0.05 * windows if dynamic else first == second


def test_each_document_is_wrapped_and_little_is_trimmed(text):
    job = make_job("roberta", text)
    (stream,), special = job.data.streams.train.values(), job.data.tokenizer.special
    batch, written, _ = masked(job, job.data.loader.counts[0])
    for ids, positions, segments in zip(written, *batch.encoder[1:3], strict=True):
        for segment in range(1, segments.max() + 1):
            first, *body, last = ids[segments == segment]
            assert (first, last) == (special.start, special.separator) and job.data.tokenizer.byte_lengths[body].all()
            assert positions[segments == segment].tolist() == list(range(len(body) + 2))
    assert (job.data.tokenizer.byte_lengths[written] > 0).sum() > 0.99 * (stream.tokens - stream.documents)


def test_next_sentence_labels_tell_the_truth(book):
    job = make_job("bert", book, seq_len=64)
    batch, written, _ = masked(job)
    whole, target = book.read_text(), batch.targets["next_sentence"]
    assert target.labels.mean() == pytest.approx(0.5, abs=0.07) and (target.at == 0).all()
    in_pair = batch.encoder.segments == 1
    for ids, types, is_pair, (label,) in zip(written, batch.encoder.types, in_pair, target.labels, strict=True):
        a, b = (job.data.tokenizer.decode(ids[is_pair & (types == kind)]) for kind in (0, 1))
        assert a.endswith(".") and b in whole
        assert ids[types.argmax() - 1] == job.data.tokenizer.special.separator
        if min(len(a), len(b)) > 45:  # Shorter ones occur twice by chance.
            assert (a + b in whole) == (label == 0)


def test_next_sentence_rows_keep_the_short_documents(text):
    with_pairs = make_job("bert", text, seq_len=128).data.loader.at(0).batch.encoder
    assert (with_pairs.segments > 0).mean() > 0.95
    assert with_pairs.segments.max() > 1


def test_validation_is_the_same_whatever_the_training_settings(text):
    def rows(size, **overrides):
        job = make_job("bert", text, **overrides)
        found = batches.ValidationLoader(job.data.streams.valid["stories.txt"], job.task, job.data.layout, 200, size)
        table = np.concatenate([np.concatenate(jax.tree.leaves(rows.batch), axis=1) for rows in found])
        return table[table[:, 0] != job.data.tokenizer.special.pad].tolist()

    changed = {"seed": 3, "task__mask_rate": 0.5, "task__nsp": False, "task__mix": "1,0,0", "task__whole_word": True}
    assert rows(4) == rows(5, **changed) != []
