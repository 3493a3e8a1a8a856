import jax
import numpy as np
import pytest
from helpers import PAIRED, RECIPES, make_job
from hypothesis import given, settings
from hypothesis import strategies as st


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(seq_len=st.integers(8, 700), seed=st.integers(0, 2**32 - 1))
def test_every_token_is_scored_once_an_epoch(text, seq_len, seed):
    job = make_job("gpt", text, seq_len=seq_len, seed=seed)
    (stream,), (windows,) = job.data.streams.train.values(), job.data.loader.counts
    rows = job.data.loader.at(0, np.arange(windows))
    target = rows.batch.targets["tokens"]
    assert rows.tokens == stream.tokens and rows.bytes == stream.bytes
    assert sorted(target.labels[target.weights > 0]) == sorted(stream.read([0], stream.tokens)[0])


def test_documents_open_with_start_and_are_scored_to_their_end(text):
    job = make_job("gpt", text)
    batch, special = job.data.loader.at(0, np.arange(40)).batch, job.data.tokenizer.special
    (ids, positions, segments, _), labels = batch.decoder, batch.targets["tokens"].labels
    ended = labels[:, :-1] == special.end
    assert ended.any()
    assert (ids[:, 1:] == np.where(ended, special.start, labels[:, :-1])).all()
    assert (positions[:, 1:] == np.where(ended, 0, positions[:, :-1] + 1)).all()
    assert (np.diff(segments) == ended).all()


def test_without_isolation_a_row_is_one_document(text):
    tokens = make_job("gpt", text, data__isolate=False).data.loader.at(0).batch.decoder
    assert tokens.segments is None and (tokens.positions == np.arange(32)).all()


@pytest.mark.parametrize("recipe", RECIPES + PAIRED)
def test_a_row_depends_only_on_seed_step_and_its_place(text, recipe):
    def flat(batch):
        return np.concatenate(jax.tree.leaves(batch), axis=1)

    batches = make_job(recipe, text).data.loader
    whole = flat(batches.at(7).batch)
    halves = [flat(make_job(recipe, text).data.loader.at(7, rows).batch) for rows in np.split(np.arange(8), 2)]
    assert (np.concatenate(halves) == whole).all()
    assert len(np.unique(whole, axis=0)) == 8
    assert (flat(make_job(recipe, text, seed=1).data.loader.at(7).batch) != whole).any()
    assert (flat(make_job(recipe, text, seed=1, data__seed=0).data.loader.at(7).batch) == whole).all()
