"""Damaged records, shards and cache entries, and sizes that cannot fit."""

import shutil

import pytest
from helpers import flags, make_job

from bertgpt import UserError
from bertgpt.data import corpus, verifying
from bertgpt.utils import storage


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(bytes(content))


def keep_lines(path, count):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


@pytest.fixture
def prepared(cli, tokenizer, text, tmp_path):
    def shard(out):
        tokenizer.save(tmp_path / "tokenizer")
        cli("prepare", text, "--tokenizer", tmp_path / "tokenizer", "--out", out)
        return out / corpus.Corpus(out).shards("train")[0]["file"]

    return shard


def test_a_damaged_shard_is_not_trained_on(cli, prepared, tmp_path):
    shard = prepared(tmp_path / "corpus")
    make_job("gpt", tmp_path / "corpus").data.check()
    flip_a_bit(shard)
    assert shard.name in cli.refusal("train", *flags("gpt", tmp_path / "corpus"), "--workdir", tmp_path / "run")


def test_a_shard_is_read_only_once(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(verifying, "_SETTLED_SECONDS", 0)
    prepared(tmp_path / "corpus")
    verifying.require_whole(corpus.Corpus(tmp_path / "corpus"))
    monkeypatch.delattr(verifying, "is_unchanged")
    assert verifying.damaged_shards(corpus.Corpus(tmp_path / "corpus")) == []


def test_a_buckets_listing_shows_the_damage(prepared, bucket, monkeypatch):
    shard = prepared(bucket)
    monkeypatch.delattr(verifying, "is_unchanged")
    verifying.require_whole(corpus.Corpus(bucket))
    storage.write_whole(shard, storage.read(shard)[::-1])
    with pytest.raises(UserError, match=shard.name):
        verifying.require_whole(corpus.Corpus(bucket))


@pytest.mark.parametrize("pattern", ["corpora/*/corpus.json", "corpora/*/*.train", "tokenizers/*/*.model"])
def test_a_damaged_cache_entry_is_made_again(text, tmp_path, pattern):
    def first_batch():
        return make_job("gpt", text, data__cache=str(tmp_path)).data.loader.at(0).batch.decoder.ids.tolist()

    expected = first_batch()
    (entry,) = tmp_path.glob(pattern)
    entry.write_bytes(entry.read_bytes()[::-1])
    assert first_batch() == expected


def test_a_report_names_the_damage_and_shows_the_other_runs(cli, trained, tmp_path):
    for name in ("whole", "cut", "broken"):
        shutil.copytree(trained("gpt"), tmp_path / name)
    keep_lines(tmp_path / "cut/metrics.jsonl", 4)
    (tmp_path / "broken/run.json").write_text('{"format": 1, "con')
    said = cli("report", tmp_path).err
    assert "broken/run.json" in said and "cut/metrics.jsonl" in said
    rows = {row["run"].rpartition("/")[2]: row for row in cli.json("report", tmp_path)["results"]}
    assert rows["whole"]["state"] == rows["cut"]["state"] == "finished"
    assert rows["whole"]["metrics"] and not rows["cut"]["metrics"], "an earlier loss is not the final one"


def test_a_resume_names_the_gap_in_its_metrics(cli, text, tmp_path):
    command = "train", *flags("gpt", text, optim__schedule="constant"), "--workdir", tmp_path
    cli(*command)
    keep_lines(tmp_path / "metrics.jsonl", 2)
    assert (
        "lost its lines after step 4, so its curves have a gap up to step 12" in cli(*command, "--config.steps=14").err
    )


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("seq_len", "1e9", "seq_len=1,000,000,000 would not fit"),
        ("batch_size", "1e9", "batch_size=1,000,000,000 would not fit"),
        ("batch_size", "1e7", "a step on 10,000,000 rows of 32 tokens needs"),
        ("model__width", 1000000, "the parameters and the optimizer's state need"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_tried(cli, text, tmp_path, key, value, message):
    assert message in cli.refusal("train", *flags("gpt", text, **{key: value}), "--workdir", tmp_path / "run")
