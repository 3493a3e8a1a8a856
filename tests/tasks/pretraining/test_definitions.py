"""The objectives of the papers' ablations, each against its definition."""

import collections
import itertools
import re

import jax
import numpy as np
import pytest
from helpers import make_job, stories
from scipy import special

import bertgpt
from bertgpt.tasks.pretraining import electra

PLAIN = {"task__mask_rate": 0, "task__permute_sentences": False}
SENTINEL = r"<extra_id_\d+>"


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("book") / "book.txt"
    path.write_text(" ".join(stories(1500)))
    return path


def batch_of(job, rows=300, step=0):
    return job.data.loader.at(step, np.arange(rows)).batch


def pairs(job, rows=300):
    """The ids of each example's input and target, without BOS and EOS."""
    batch = batch_of(job, rows)
    edges = job.data.tokenizer.special.start, job.data.tokenizer.special.end
    for row in range(rows):
        for segment in range(1, batch.decoder.segments[row].max() + 1):
            source = batch.encoder.ids[row][batch.encoder.segments[row] == segment]
            target = batch.targets["tokens"].labels[row][batch.decoder.segments[row] == segment]
            yield source[~np.isin(source, edges)], target[~np.isin(target, edges)]


def run_lengths(mask_BL):
    return [len(list(run)) for row in mask_BL for is_set, run in itertools.groupby(row) if is_set]


def chosen_positions(batch):
    target = batch.targets["tokens"]
    chosen_BL = np.zeros(batch.last.ids.shape, bool)
    np.put_along_axis(chosen_BL, target.at, target.weights > 0, 1)
    return chosen_BL


def test_validation_tasks_are_recorded_as_they_were_released():
    assert repr(bertgpt.Span().for_validation()) == "Span(mask_rate=0.15, mean_span=3.0)"
    assert (
        repr(bertgpt.Masked())
        == "Masked(mask_rate=0.15, mix=(0.8, 0.1, 0.1), dynamic=True, whole_word=False, nsp=False)"
    )
    assert repr(bertgpt.Denoise()).endswith("token_mask_rate=0.0, rotate_rate=0.0)")


@pytest.mark.parametrize("rate", [0.15, 0.5])
def test_iid_corruption_has_geometric_runs_with_one_sentinel_each(book, rate):
    job = make_job("t5", book, seq_len=128, task__iid=True, task__mask_rate=rate)
    sentinels = job.data.tokenizer.special.sentinels
    found = list(pairs(job))
    noise = sum((~np.isin(target, sentinels)).sum() for _, target in found)
    runs = sum(np.isin(target, sentinels).sum() for _, target in found)
    kept = sum((~np.isin(source, sentinels)).sum() for source, _ in found)
    assert noise / (noise + kept) == pytest.approx(rate, abs=0.01)
    assert noise / runs == pytest.approx(1 / (1 - rate), rel=0.03)
    untrimmed = [np.isin(source, sentinels).sum() == np.isin(target, sentinels).sum() for source, target in found]
    assert np.mean(untrimmed) > 0.95


def test_dropped_tokens_are_the_target_and_leave_no_mark(book):
    job = make_job("t5", book, seq_len=128, task__iid=True, task__drop=True)
    marked = make_job("t5", book, seq_len=128, task__iid=True, task__drop=True, task__mask_rate=1e-9)
    found = list(pairs(job))
    assert not any(np.isin(ids, job.data.tokenizer.special.sentinels).any() for pair in found for ids in pair)
    share = sum(len(target) for _, target in found) / sum(len(source) + len(target) for source, target in found)
    assert share == pytest.approx(0.15, abs=0.01)
    assert not any(len(target) for _, target in pairs(marked, 10))


def test_deshuffling_reads_the_same_tokens_in_another_order(text):
    found = list(pairs(make_job("bart", text, **PLAIN, task__shuffle_tokens=True)))
    assert all(sorted(source) == sorted(target) for source, target in found)
    assert np.mean(np.concatenate([source == target for source, target in found if len(target) > 15])) < 0.2


def test_bert_style_corruption_masks_nine_in_ten_and_writes_the_whole_text(book):
    job = make_job("bart", book, **PLAIN, seq_len=128, task__token_mask_rate=0.15, task__random_share=0.1)
    source, target = map(np.concatenate, zip(*pairs(job), strict=True))
    is_masked = source == job.data.tokenizer.special.mask
    assert is_masked.mean() == pytest.approx(0.135, abs=0.006)
    assert (~is_masked & (source != target)).mean() == pytest.approx(0.015, abs=0.002)


@pytest.mark.parametrize("share", [0.5, 0.25])
def test_a_prefix_and_its_target_make_up_the_text(book, share):
    job = make_job("t5", book, task__name="prefix", task__target_share=share, seq_len=64)
    found = list(pairs(job))
    assert all(job.data.tokenizer.decode([*source, *target]) in book.read_text() for source, target in found)
    shares = [len(target) / (len(source) + len(target)) for source, target in found]
    assert np.mean(shares) == pytest.approx(share, abs=0.03) and max(shares) > 1.9 * share and min(shares) < 0.05


@pytest.mark.parametrize("task", ["span", "denoise", "prefix", "ul2"])
def test_a_decoder_alone_reads_the_input_and_is_scored_on_the_target(text, task):
    job = make_job("gpt", text, task__name=task, task__decoder_only=True, model__bidirectional="prefix", seq_len=64)
    batch = batch_of(job, 50)
    tokens, target = batch.decoder, batch.targets["tokens"]
    is_scored = target.weights > 0
    is_input = (tokens.types > 0) & ~is_scored
    assert np.array_equal(is_input | is_scored, tokens.segments > 0) and (tokens.segments > 0).mean() > 0.6
    # A label is the next input, so it must not be visible early.
    continues = is_scored[:, :-1] & (tokens.segments[:, 1:] == tokens.segments[:, :-1])
    assert np.array_equal(target.labels[:, :-1][continues], tokens.ids[:, 1:][continues])
    assert not tokens.types[:, 1:][continues].any()
    first_scored = is_scored.argmax(1)
    suffix = job.data.template.suffix
    assert all(
        tuple(ids[at - len(suffix) + 1 : at + 1]) == suffix
        for ids, at in zip(tokens.ids, first_scored, strict=True)
        if at
    )


def test_ul2_mixes_its_seven_denoisers_and_names_each_mode(book):
    job = make_job("ul2", book, seq_len=512)
    tokenizer = job.data.tokenizer
    seen = collections.Counter()
    for source, target in pairs(job, 700):
        mode = tokenizer.spelling(source[0])
        span_count = np.isin(target, tokenizer.special.sentinels).sum()
        noise = len(target) - span_count
        rate = noise / (noise + len(source) - 1 - span_count)
        if mode == "[S]":
            seen[mode] += 1
            assert not span_count and rate <= 0.51
        else:
            mean_span = min((3, 8, 64), key=lambda length: abs(np.log(noise / span_count / length)))
            seen[mode, mean_span, round(rate, 2)] += 1
    expected = [
        ("[R]", 3, 0.15),
        ("[R]", 8, 0.15),
        ("[X]", 3, 0.5),
        ("[X]", 8, 0.5),
        ("[X]", 64, 0.15),
        ("[X]", 64, 0.5),
    ]
    assert {kind for kind, count in seen.items() if count > 5} == {*expected, "[S]"}
    assert all(70 < seen[kind] < 130 for kind in (*expected, "[S]"))


def test_span_masks_have_spanberts_lengths_and_one_corruption_for_each_span(book):
    keys = {"task__max_span": 10, "seq_len": 2048, "model__context": 2048}
    sparse = batch_of(make_job("roberta", book, task__mask_rate=0.05, **keys), 100)
    lengths = run_lengths(chosen_positions(sparse))
    assert np.mean(lengths) == pytest.approx(3.8, abs=0.2)  # Touching spans and the last, cut one nearly cancel.

    job = make_job("roberta", book, **keys)
    batch = batch_of(job, 100)
    is_masked = batch.encoder.ids == job.data.tokenizer.special.mask
    assert chosen_positions(batch).mean() == pytest.approx(0.15, abs=0.003)
    assert is_masked.sum() / chosen_positions(batch).sum() == pytest.approx(0.8, abs=0.02)
    assert np.mean(run_lengths(is_masked)) > 3.8, "masks drawn for each token would break the spans up"


def test_whole_word_spans_split_no_word(book):
    job = make_job("roberta", book, task__max_span=10, task__whole_word=True, task__mix="0,0,1", seq_len=128)
    batch = batch_of(job, 100)
    chosen = chosen_positions(batch)
    is_edge = chosen[:, 1:] != chosen[:, :-1]
    assert job.data.tokenizer.word_starts(batch.encoder.ids)[:, 1:][is_edge].all()


def test_a_text_has_as_many_static_masks_as_asked_for(text):
    loader = make_job("roberta", text, task__dynamic=False, task__static_masks=10).data.loader
    first_window = np.zeros(400, int)
    batch = loader.rows(
        first_window, first_window, np.arange(400, dtype=np.uint64), first_window.astype(np.uint64)
    ).batch
    assert len(np.unique(batch.encoder.ids, axis=0)) == 10


@pytest.mark.parametrize("name", ["segment_pair", "sentence_pair", "full_sentences", "doc_sentences"])
def test_robertas_formats(text, name):
    is_pair = name.endswith("pair")
    job = make_job("bert", text, task__inputs=name, task__nsp=is_pair, task__mix="0,0,1", seq_len=128)
    batch = batch_of(job)
    tokens = batch.encoder
    assert 0.8 < (tokens.segments > 0).mean() < 1
    assert (tokens.segments.max() == 1) == (name == "full_sentences")

    replaced, adjacent, sentences_in_first = [], [], []
    for row, (ids, segments) in enumerate(zip(tokens.ids, tokens.segments, strict=True)):
        for segment in range(1, max(2, segments.max())):  # The last may have been trimmed to fit.
            written = job.data.tokenizer.decode(ids[segments == segment], specials=True)
            parts = re.findall(r"(?:<s>|(?<=<sep>)(?!<s>))([^<]+)<sep>", written)
            assert all(part.strip().startswith("The") for part in parts)
            assert parts[0].rstrip().endswith(".") or segments.max() == 1
            if is_pair and len(parts) == 2:
                target = batch.targets["next_sentence"]
                assert (
                    target.weights[row, segment - 1] == 1
                    and target.at[row, segment - 1] == (segments == segment).argmax()
                )
                replaced.append(target.labels[row, segment - 1])
                adjacent.append("".join(parts) in text.read_text())
                sentences_in_first.append(parts[0].count("."))
    if is_pair:
        assert np.mean(replaced) == pytest.approx(0.5, abs=0.07)
        assert np.mean(np.equal(replaced, np.logical_not(adjacent))) > 0.98
        assert (max(sentences_in_first) == 1) == (name == "sentence_pair")


@pytest.mark.parametrize("step, rate", [(0, 0.3), (500, 0.225), (5000, 0.15)])
def test_gpt_bert_predicts_a_masked_token_at_the_position_before_it(book, step, rate):
    job = make_job("gpt_bert", book, seq_len=128, batch_size=400)
    plain = batch_of(make_job("modern_gpt", book, seq_len=128, batch_size=400), 400, step)
    batch = batch_of(job, 400, step)
    weights = batch.targets["tokens"].weights
    is_masked_row = batch.decoder.types.any(1)
    assert is_masked_row.mean() == pytest.approx(15 / 16, abs=0.03)
    assert np.array_equal(batch.targets["tokens"].labels, plain.targets["tokens"].labels)
    assert np.array_equal(batch.decoder.ids[~is_masked_row], plain.decoder.ids[~is_masked_row])
    assert np.array_equal(weights[~is_masked_row], plain.targets["tokens"].weights[~is_masked_row])

    is_predicted = np.roll(weights[is_masked_row] > 0, 1, axis=1)
    is_changed = (batch.decoder.ids != plain.decoder.ids)[is_masked_row]
    assert is_predicted.mean() == pytest.approx(rate, abs=0.01) and not (is_changed & ~is_predicted).any()
    assert is_changed.sum() / is_predicted.sum() == pytest.approx(0.9, abs=0.02)


def test_samples_follow_the_generators_distribution():
    probabilities = np.array([0.1, 0.0, 0.6, 0.3])
    logits = np.broadcast_to(np.log(probabilities + 1e-30), (100, 100, 4))
    samples = electra._sample(logits, jax.random.split(jax.random.key(0), 100))
    np.testing.assert_allclose(np.bincount(samples.ravel()) / samples.size, probabilities, atol=0.015)


@pytest.mark.parametrize("objective", ["detect", "detect_masked", "replace_mlm", "all_tokens_mlm"])
def test_electras_losses(text, objective):
    job = make_job("electra", text, task__objective=objective, model__token_head=True, model__init_std=0.3, seq_len=64)
    batch = batch_of(job, 40)
    chosen = batch.targets["generator"]
    is_real = batch.encoder.segments > 0
    is_chosen = chosen_positions(batch._replace(targets={"tokens": chosen}))
    originals = batch.encoder.ids.copy()
    np.put_along_axis(originals, chosen.at, chosen.labels, 1)
    assert is_chosen.sum() / is_real.sum() == pytest.approx(0.145, abs=0.01)
    assert (batch.encoder.ids != originals).sum() / is_chosen.sum() == pytest.approx(0.85, abs=0.05)

    @jax.jit
    def run(params):
        model = job.model.module.bind({"params": params})
        sampled, _ = job.task.before_forward(model, batch, None)
        x = model(sampled)
        gate = model.logits(x, name="replaced")[..., 0] if job.task.heads() else x[..., 0]
        return sampled.encoder.ids, model.logits(x), gate, sum(job.task.loss(model, x, sampled).values())

    params = jax.tree.map(
        lambda box: box.value, job.model.module.new_params(jax.random.key(0)), is_leaf=lambda x: hasattr(x, "names")
    )
    ids, logits, gate, loss = jax.device_get(run(params))
    assert np.array_equal(ids[~is_chosen], originals[~is_chosen]) and (ids != originals)[is_chosen].mean() > 0.9
    p_replaced = special.expit(gate.astype(float))
    p_token = np.take_along_axis(special.softmax(logits.astype(float), -1), originals[..., None], -1)[..., 0]
    detection = -50 * np.log(np.where(ids != originals, p_replaced, 1 - p_replaced))
    expected = {
        "detect": detection[is_real],
        "detect_masked": detection[is_chosen],
        "replace_mlm": -np.log(p_token)[is_chosen],
        "all_tokens_mlm": -np.log((1 - p_replaced) * (ids == originals) + p_replaced * p_token)[is_real],
    }
    assert loss == pytest.approx(expected[objective].sum(), rel=1e-4)
