"""Span corruption and denoising."""

import collections
import re

import numpy as np
import pytest
from helpers import PAIRED, logits, make_job, random_model, stories

from bertgpt.batch import Batch, Tokens

PLAIN = {"task__mask_rate": 0, "task__permute_sentences": False}


def examples(job, rows=300):
    """The (input, target) of each packed example, as text, and the batch."""
    batch, found = job.data.loader.at(0, np.arange(rows)).batch, []
    for row in range(rows):
        for segment in range(1, batch.decoder.segments[row].max() + 1):
            source = batch.encoder.ids[row][batch.encoder.segments[row] == segment]
            target = batch.targets["tokens"].labels[row][batch.decoder.segments[row] == segment]
            found.append([job.data.tokenizer.decode(ids, specials=True) for ids in (source, target)])
    return found, batch


@pytest.mark.parametrize("seq_len, rate", [(8, 0.15), (8, 0.9), (32, 0.15), (512, 0.5)])
def test_putting_the_spans_back_gives_the_text(text, seq_len, rate):
    found, _ = examples(make_job("t5", text, seq_len=seq_len, task__mask_rate=rate), 300 if seq_len < 99 else 20)
    whole = [(source, target) for source, target in found if source.endswith("</s>") and target.endswith("</s>")]
    assert len(whole) > 0.9 * len(found)
    for source, target in whole:
        spans = re.findall(r"(<extra_id_\d+>)([^<]+)", target)
        assert re.findall(r"<extra_id_\d+>", source) == [f"<extra_id_{n}>" for n in range(len(spans))]
        for sentinel, span in spans:
            source = source.replace(sentinel, span)
        assert source.removesuffix("</s>") in text.read_text()


def test_spans_cover_their_share_and_start_and_end_anywhere(tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(stories(1500)))
    job = make_job("t5", tmp_path / "book.txt", seq_len=512)
    _, batch = examples(job, 200)
    labels, is_gap = batch.targets["tokens"].labels, np.isin(batch.encoder.ids, job.data.tokenizer.special.sentinels)
    # T5's own figures: 568 tokens become 512 in and 114 out.
    assert job.data.loader.sizes == [568] and np.median(batch.targets["tokens"].weights.sum(1)) == 114
    assert np.median((job.data.tokenizer.byte_lengths[labels] > 0).sum(1)) == 85 and np.median(is_gap.sum(1)) == 28
    assert 0 < is_gap[:, 0].mean() < 0.2 and 0 < is_gap[:, -2].mean() < 0.2


@pytest.mark.parametrize("recipe", PAIRED)
def test_the_decoder_reads_its_start_and_then_the_labels_and_little_is_trimmed(text, recipe):
    job = make_job(recipe, text, seq_len=128)
    (stream,), (windows,) = job.data.streams.train.values(), job.data.loader.counts
    _, batch = examples(job, windows)
    (ids, positions, segments, _), (_, labels, weights) = batch.decoder, batch.targets["tokens"]
    assert ((weights > 0) == (segments > 0)).all() and segments.max() > 2
    assert (ids == np.where(positions == 0, job.data.template.decoder_start, np.roll(labels, 1, 1)))[segments > 0].all()
    seen = (job.data.tokenizer.byte_lengths[labels] > 0).sum()
    seen += (job.data.tokenizer.byte_lengths[batch.encoder.ids] > 0).sum() * (recipe == "t5")
    assert 0.99 < seen / (stream.tokens - stream.documents) <= 1


def test_infilling_replaces_poisson_spans_by_one_mask(text):
    job = make_job("bart", text, task__permute_sentences=False, seq_len=256)
    found, batch = examples(job, 100)
    assert all(re.fullmatch(re.escape(source).replace("<mask>", ".*"), target) for source, target in found[:200])
    kept, written = (
        (job.data.tokenizer.byte_lengths[x] > 0).sum() for x in (batch.encoder.ids, batch.targets["tokens"].labels)
    )
    assert 1 - kept / written == pytest.approx(0.3, abs=0.005)
    assert (written - kept) / (batch.encoder.ids == job.data.tokenizer.special.mask).sum() == pytest.approx(3, abs=0.3)


def test_each_other_corruption_does_only_what_it_says(text):
    def pairs(**overrides):
        found, _ = examples(make_job("bart", text, **PLAIN | overrides), 100)
        assert all(side.startswith("<s>") and side.endswith("</s>") for pair in found for side in pair)
        assert (np.mean([source != target for source, target in found]) > 0.4) == bool(overrides)
        return [(source[3:-4], target[3:-4]) for source, target in found]

    assert all(source == target for source, target in pairs())
    for source, target in pairs(task__permute_sentences=True):
        assert collections.Counter(source) == collections.Counter(target)
        assert all(sentence in source for sentence in re.findall(r"[^.]*\.", target))
    assert all(len(source) == len(target) and source in target * 2 for source, target in pairs(task__rotate_rate=1))
    for source, target in pairs(task__delete_rate=0.2):
        remaining = iter(target)
        assert all(character in remaining for character in source)
    for source, target in pairs(task__token_mask_rate=0.2):
        assert re.fullmatch(re.escape(source).replace("<mask>", ".{1,7}"), target)


@pytest.mark.parametrize("recipe", PAIRED)
def test_a_packed_example_reads_its_own_input_and_no_other(recipe):
    model, params = random_model(recipe)

    def run(sources, targets):
        def row(parts):
            fields = ([n for part in parts for n in part], [n for part in parts for n in range(len(part))])
            segments = [number for number, part in enumerate(parts, 1) for _ in part]
            return Tokens(*(np.pad(field, (0, 12 - len(field)))[None] for field in (*fields, segments)))

        return logits(model, params, Batch(row(sources), row(targets)))[0]

    alone = run([[9, 8, 7, 6]], [[3, 4, 5]])[:3]
    np.testing.assert_allclose(run([[5, 6], [9, 8, 7, 6]], [[1, 2, 3, 4], [3, 4, 5]])[4:7], alone, atol=2e-5)
    np.testing.assert_allclose(run([[9, 8, 7, 6]], [[3, 4, 20]])[:2], alone[:2], atol=2e-5)
    assert np.abs(run([[9, 8, 7, 20]], [[3, 4, 5]])[0] - alone[0]).max() > 1e-3
