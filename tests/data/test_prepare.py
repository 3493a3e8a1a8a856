import gzip
import importlib.util
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet
import pytest
import zstandard
from helpers import KINDS, flags, make_job, results, snapshot, stories, write_stories

from bertgpt import UserError
from bertgpt.data import beam, corpus, order, passages, shards, tokenizers, windows, writing
from bertgpt.settings import TokenizerSettings
from bertgpt.utils import storage

DOCUMENTS = [f"{story}\nCafé." for story in stories(60)]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
PLAIN = "\n<|endoftext|>\n".join(DOCUMENTS) + "\n"


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), sink := pyarrow.BufferOutputStream(), row_group_size=7)
    return sink.getvalue().to_pybytes()


SAVED = {
    "bom and crlf": {"a.jsonl": JSONL.replace("\n", "\r\n").encode("utf-8-sig")},
    "utf-16": {"a.txt": PLAIN.encode("utf-16")},
    "blank lines, no last newline": {"a.jsonl": JSONL.replace("\n", "\n\n").rstrip().encode()},
    "empty records": {"a.jsonl": JSONL.replace("\n", '\n{"text": " "}\n{"text": null}\n', 1).encode()},
    "another field": {"a.json": JSONL.replace('"text"', '"Content"').encode()},
    "jsonl named txt": {"a.txt": JSONL.encode()},
    "wiki": {"AA/wiki_00": "".join(f'<doc id="1" title="a">\n{text}\n</doc>\n' for text in DOCUMENTS).encode()},
    "a file each, and litter": {
        ".DS_Store": b"\0",
        **{f"{n:02}.txt": text.encode() for n, text in enumerate(DOCUMENTS)},
    },
    "gzip": {"a.jsonl.GZ": gzip.compress(JSONL.encode())},
    "zstandard": {"a.txt.zst": zstandard.compress(PLAIN.encode())},
    "parquet": {"a.parquet": parquet(id=range(60), text=DOCUMENTS)},
}


@pytest.fixture
def prepare(cli, tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer")

    def run(out, *arguments, call=cli.json):
        return call("prepare", "--tokenizer", tmp_path / "tokenizer", "--out", out, *arguments)

    return run


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_CHARACTERS", 5000)
    monkeypatch.setattr(writing, "PART_BYTES", 20_000)


def ids(folder):
    streams = [corpus.Corpus(folder).stream(side) for side in corpus.SIDES]
    return [(stream.fingerprint, stream.read([0], stream.tokens)[0].tolist()) for stream in streams]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("case", SAVED)
def test_files_as_people_save_them_give_the_clean_corpus(prepare, tmp_path, monkeypatch, case):
    (tmp_path / "clean.jsonl").write_bytes(JSONL.encode())
    expected = prepare(tmp_path / "clean", tmp_path / "clean.jsonl")
    for name, content in SAVED[case].items():
        storage.write_whole(tmp_path / "saved" / name, content)
    monkeypatch.setattr(shards, "SHARD_CHARACTERS", 3000)  # Nor does it matter where shards end.
    assert prepare(tmp_path / "out", tmp_path / "saved") == expected | {"skipped": 2 * (case == "empty records")}
    assert ids(tmp_path / "out") == ids(tmp_path / "clean")
    assert (expected["documents"], expected["bytes"]) == (60, len("".join(DOCUMENTS).encode()))


@pytest.mark.parametrize("kind", KINDS)
def test_one_very_long_line_gives_the_ids_of_the_whole(kind):
    tokenizer = tokenizers.train(stories(200), TokenizerSettings(kind, 240 if kind in ("bpe", "wordpiece") else 430))
    line = " ".join(stories(600)).replace("cat", " cat\t")
    assert len(passages._passages(line, tokenizer)) > 4 and tokenizer.splits_at_spaces
    assert shards.encode(tokenizer, [line])[0].tolist() == [*tokenizer.encode(line), tokenizer.special.end]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("words", ["猫 狗 在 叫 。 \n 河边", "แมว หมา ร้อง ที่ น้ำ"], ids=["Chinese", "Thai"])
def test_text_without_spaces_is_cut_into_passages_with_the_ids_of_the_whole(kind, words, monkeypatch):
    monkeypatch.setattr(passages, "PASSAGE", 1000)
    draw = random.Random(0)
    lines = ["".join(draw.choices(words.split(" "), k=20)) for _ in range(200)]
    settings = TokenizerSettings(kind, 240 if kind in ("bpe", "wordpiece") else 430)
    tokenizer = tokenizers.train([*stories(200), *lines], settings)
    whole = "\n".join(lines)
    assert max(map(len, passages._passages(whole, tokenizer))) < 2500
    assert shards.encode(tokenizer, [whole])[0].tolist() == [*tokenizer.encode(whole), tokenizer.special.end]


def test_bad_files_are_named(cli, prepare, tmp_path):
    cases = {
        "a.txt": (
            ("fine\n" + PLAIN).encode("cp1252"),
            "a.txt, line 3: this is not utf-8 text; give its encoding, as in --encoding",
        ),
        "a.parquet": (parquet(story=["a"]), "no field 'text' among 'story'"),
        "b.parquet": (parquet(text=DOCUMENTS)[:-20], "as Parquet"),
        "c.parquet": (parquet(text=[b"a", b"\xff"]), "row 2"),
        "a.pdf": (b"%PDF-1.7\n\0\0", "binary"),
    }
    for name, (content, message) in cases.items():
        (tmp_path / name).write_bytes(content)
        assert message in prepare(tmp_path / "out", tmp_path / name, call=cli.refusal)
        assert not (tmp_path / "out").exists()
    assert prepare(tmp_path / "out", tmp_path / "a.txt", "--encoding=cp1252")["documents"] == 60


def test_a_corrected_command_may_use_the_same_folder(cli, prepare, tmp_path):
    write_stories(tmp_path / "1.txt")
    (tmp_path / "2.txt").write_bytes("Fine<|endoftext|>\nCafé".encode("cp1252"))
    arguments = tmp_path / "out", tmp_path / "**/*.txt"
    assert "2.txt, line 2" in prepare(*arguments, call=cli.refusal)
    assert prepare(*arguments, "--encoding=cp1252")["documents"] == 402


def test_a_glob_leaves_out_the_corpus_that_it_is_prepared_into(prepare, tmp_path):
    storage.write_whole(tmp_path / "text/a.txt", PLAIN.encode())
    arguments = tmp_path / "text/out", tmp_path / "text/**"
    assert prepare(*arguments) == prepare(*arguments)


def test_lost_text_is_warned_of_and_a_normaliser_makes_another_tokenizer(cli, text, tmp_path):
    for name, options in {"wp": ["--kind=wordpiece"], "lower": ["--kind=byte-bpe", "--lowercase"]}.items():
        cli("tokenizer", "train", text, *options, "--merges=0", "--out", tmp_path / name)
    (tmp_path / "a.txt").write_text("Кот cat " * 99, encoding="utf-8")
    assert (
        "25% of the tokens"
        in cli("prepare", tmp_path / "a.txt", "--tokenizer", tmp_path / "wp", "--out", tmp_path / "c").err
    )
    assert not tokenizers.plain_bytes().extends(tokenizers.load(tmp_path / "lower"))


def test_reads_cross_shards(prepare, tokenizer, text, tmp_path, small_shards):
    prepare(tmp_path / "out", text, "--held-out=0")
    expected = [token for story in stories(400) for token in (*tokenizer.encode(story), tokenizer.special.end)]
    stream, starts = corpus.Corpus(tmp_path / "out").stream("train"), range(0, len(expected) + 40, 937)
    assert len(list(tmp_path.glob("out/*.train"))) > 5
    assert [ids.tolist() for ids in stream.read(starts, 3000)] == [expected[start : start + 3000] for start in starts]


@pytest.mark.parametrize("writes", [3, 12, 31])
def test_killed_and_run_again_it_goes_on_and_gives_the_same_corpus(cli, prepare, tmp_path, small_shards, writes):
    for number in range(3):
        write_stories(tmp_path / f"{number}.txt", 130, number)
    prepare(tmp_path / "whole", tmp_path / "*.txt")
    script = f"""
import os, pathlib, sys
from bertgpt import cli
from bertgpt.data import shards, writing
shards.SHARD_CHARACTERS, writing.PART_BYTES, left, replace = 5000, 20_000, [0] * {writes}, pathlib.Path.replace
pathlib.Path.replace = lambda *paths: replace(*paths) if left and not left.pop() else os.kill(os.getpid(), 9)
cli.main(sys.argv[1:])
"""
    killed = prepare(
        tmp_path / "out",
        tmp_path / "*.txt",
        call=lambda *a: subprocess.run(
            [sys.executable, "-c", script, *a], env=os.environ | {"BERTGPT_CACHE": "/dev/null/none"}
        ),
    )
    assert killed.returncode == -9 and "unfinished" in cli.refusal("batch", *flags("gpt", tmp_path / "out"))
    done = {path: stamp for path, stamp in snapshot(tmp_path / "out").items() if path.with_suffix(".json").exists()}
    prepare(tmp_path / "out", tmp_path / "*.txt")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert done.items() <= snapshot(tmp_path / "out").items()


def test_a_lost_shard_is_refused_and_rebuilt(prepare, text, tmp_path, small_shards):
    prepare(tmp_path / "out", text)
    whole = contents(tmp_path / "out")
    for damage in (lambda path: path.unlink(), lambda path: path.write_bytes(b"ab")):
        damage(tmp_path / "out/00000-00002.train")
        with pytest.raises(UserError, match="missing or short"):
            ids(tmp_path / "out")
        prepare(tmp_path / "out", text)
        assert contents(tmp_path / "out") == whole


@pytest.mark.parametrize("content", ["{", '{"format": 1}'])
def test_a_damaged_manifest_names_its_remedy_and_is_rebuilt(prepare, text, tmp_path, monkeypatch, content):
    prepare(tmp_path / "out", text)
    whole = contents(tmp_path / "out")
    (tmp_path / "out/corpus.json").write_text(content)
    with pytest.raises(UserError, match="`bertgpt prepare` line rebuilds it"):
        ids(tmp_path / "out")
    monkeypatch.setattr(shards, "encode", None)
    prepare(tmp_path / "out", text)
    assert contents(tmp_path / "out") == whole


@pytest.mark.parametrize("more", [(), ("--verify",)])
def test_a_newer_manifest_is_refused_and_not_taken_for_damage(cli, prepare, text, tmp_path, more):
    prepare(tmp_path / "out", text)
    (tmp_path / "out/corpus.json").write_text('{"format": 2}')
    before = contents(tmp_path / "out")
    assert "has format 2" in prepare(tmp_path / "out", text, *more, call=cli.refusal)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("name, at", [("00000-00002.train", 100), ("00000-00002.train", -2), ("corpus.json", None)])
def test_verifying_mends_what_changed_and_rewrites_no_other_shard(prepare, text, tmp_path, small_shards, name, at):
    prepare(tmp_path / "out", text)
    whole, path = contents(tmp_path / "out"), tmp_path / "out" / name
    content = bytearray(path.read_bytes())
    content[at or content.rindex(b'"bytes": ') + 10] ^= 1
    path.write_bytes(content)
    others = {
        file: stamp for file, stamp in snapshot(tmp_path / "out").items() if file.stem not in (path.stem, "corpus")
    }
    prepare(tmp_path / "out", text, "--verify")
    assert contents(tmp_path / "out") == whole and others.items() <= snapshot(tmp_path / "out").items()


def test_other_text_or_another_tokenizer_never_reuses_a_corpus(cli, prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("bertgpt.data.sources._SETTLED_SECONDS", -1)
    path = write_stories(tmp_path / "a.txt")
    prepare(tmp_path / "out", path)
    before, cached = snapshot(tmp_path / "out"), make_job("gpt", path).data.streams.train["a.txt"].fingerprint
    with monkeypatch.context() as patch:  # Text that has not changed is neither hashed nor tokenized again.
        patch.setattr(storage, "digest", None)
        patch.setattr(shards, "write_part", None)
        assert make_job("gpt", path).data.streams.train["a.txt"].fingerprint == cached
        prepare(tmp_path / "out", path)

    tokenizers.plain_bytes().save(tmp_path / "bytes")
    assert "other text" in prepare(tmp_path / "out", path, "--tokenizer", tmp_path / "bytes", call=cli.refusal)
    assert "another tokenizer" in cli.refusal(
        "batch", *flags("gpt", tmp_path / "out", tokenizer__path=tmp_path / "bytes")
    )
    stat = path.stat()
    path.write_text(path.read_text().replace("cat", "rat"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # The same size and time.
    assert "other text" in prepare(tmp_path / "out", path, call=cli.refusal)
    assert make_job("gpt", path).data.streams.train["a.txt"].fingerprint != cached
    assert "not empty" in prepare(tmp_path, path, call=cli.refusal)
    assert snapshot(tmp_path / "out") == before


@pytest.mark.slow
def test_a_prepared_corpus_is_a_source(cli, prepare, text, tmp_path):
    out = tmp_path / text.name
    counts = prepare(out, text)
    for name, source in (("raw", text), ("prepared", out)):
        cli("train", *flags("gpt", source), "--workdir", tmp_path / name)
    assert results(tmp_path / "raw") == results(tmp_path / "prepared")
    assert cli.json("info", "--config=gpt", f"--config.data.train={out}") == cli.json(
        "info", "--config=gpt", "--config.tokenizer.vocab_size=440"
    )
    assert make_job("gpt", out, data__valid=text).data.streams.train[text.name].tokens == counts["tokens"]
    (tmp_path / "link").symlink_to(out)
    assert (
        make_job("gpt", tmp_path / "link", data__valid=out).data.streams.valid[text.name].tokens
        == counts["valid_tokens"]
    )
    assert prepare(tmp_path / "again", out) == counts and ids(tmp_path / "again") == ids(out)
    prepare(tmp_path / "all", text, "--held-out=0")
    assert "no held-out text" in cli.refusal("batch", *flags("gpt", tmp_path / "all"))


def test_a_small_corpus_in_a_bucket_is_read_once(prepare, bucket, emulator, text, tmp_path):
    for folder in (bucket, tmp_path / "corpus"):
        prepare(folder, text)
    batches = make_job("gpt", bucket).data.loader
    before = len(emulator.read_text().splitlines())
    found = [batches.at(step).batch for step in range(20)]
    assert len(emulator.read_text().splitlines()) - before <= 1
    on_disk = make_job("gpt", tmp_path / "corpus").data.loader
    np.testing.assert_equal(found, [on_disk.at(step).batch for step in range(20)])


@pytest.mark.parametrize("recipe", ["gpt", "bert"])
def test_a_large_corpus_in_a_bucket_costs_a_request_for_32_rows(
    prepare, bucket, emulator, tmp_path, monkeypatch, recipe
):
    monkeypatch.setattr(order, "LARGE", 100)
    monkeypatch.setattr("bertgpt.data.corpus.SMALL_BYTES", 100)
    prepare(bucket, write_stories(tmp_path / "a.txt", 3000))
    batches, first = make_job(recipe, bucket).data.loader, 64 * 10**4  # Many epochs in.
    before = len(emulator.read_text().splitlines())
    with ThreadPoolExecutor(4) as workers:
        found = [rows.batch for rows in workers.map(batches.at, range(first, first + 192))]
    assert 0 < len(emulator.read_text().splitlines()) - before <= 192 * 8 / 32

    direct = make_job(recipe, bucket).data.loader
    monkeypatch.setattr(windows.Reader, "_from_blocks", windows.Reader._with_previous)
    for step in (0, 63, 100):
        np.testing.assert_equal(direct.at(first + step).batch, found[step])


@pytest.mark.slow
def test_apache_beam_writes_the_same_corpus(cli, prepare, tmp_path, small_shards, monkeypatch):
    for number in range(3):
        write_stories(tmp_path / f"{number}.txt", 130, number)
    on_beam = tmp_path / "*.txt", "--apache-beam", "--runner=FnApiRunner"
    if not importlib.util.find_spec("apache_beam"):
        assert "bertgpt[beam]" in prepare(tmp_path / "beam", *on_beam, call=cli.refusal)
        pytest.skip("the beam extra is not installed")
    prepare(tmp_path / "here", tmp_path / "*.txt")
    run = beam.write
    monkeypatch.setattr(beam, "write", lambda *a: (run(*a), monkeypatch.setattr(shards, "encode", None)))
    prepare(tmp_path / "beam", *on_beam)
    assert contents(tmp_path / "beam") == contents(tmp_path / "here")
    assert "--apache-beam" in prepare(tmp_path / "no", *on_beam[:2], "--runner=Nothing", call=cli.refusal)
