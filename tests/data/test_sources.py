import pytest
from helpers import make_job, stories, write_stories

from bertgpt.data.sources import Source
from bertgpt.data.validation_split import LONG
from bertgpt.utils import storage


def sides(path, share=0.02):
    split = list(Source(str(path), held_out=share).split())
    return [[text for side, text in split if side == wanted] for wanted in ("train", "valid")]


def test_folders_and_globs_are_sorted_and_skip_hidden_files(tmp_path):
    for name in ("b.txt", "a.txt", "sub/c.md", ".DS_Store", ".git/d.txt", "run/run.json", "[x].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(Source(str(tmp_path)).documents()) == ["[x].txt", "a.txt", "b.txt", "sub/c.md"]
    assert list(Source(f"{tmp_path}/**/*.md").documents()) == ["sub/c.md"]
    assert list(Source(f"{tmp_path}/[x].txt").documents()) == ["[x].txt"]


def test_a_bucket_is_listed_as_a_disk_is(bucket):
    for name in ("b.txt", "a.txt", "sub/c.md", ".git/d.txt", "run/run.json", "run/e.md"):
        storage.write_whole(bucket / name, name.encode())
    assert list(Source(str(bucket)).documents()) == ["a.txt", "b.txt", "sub/c.md"]
    assert list(Source(f"{bucket}/**/*.md").documents()) == ["sub/c.md"]
    assert list(Source(f"{bucket}/s*").documents()) == ["sub/c.md"]


def test_held_out_documents_are_whole_and_never_trained_on(tmp_path):
    documents = stories(2000) * 2
    (tmp_path / "a.txt").write_text("<|endoftext|>".join(documents))
    train, valid = sides(tmp_path)
    assert sorted(train + valid) == sorted(documents)
    assert not set(train) & set(valid)
    assert 0.01 < len(valid) / len(documents) < 0.03


@pytest.mark.parametrize("count", [2, 3, 10])
def test_a_few_documents_leave_some_on_each_side(tmp_path, count):
    train, valid = sides(write_stories(tmp_path / "a.txt", count))
    assert train and valid and len(train + valid) == count


@pytest.mark.parametrize("length", [5000, 3 * LONG])
def test_a_lone_or_long_document_gives_a_passage(tmp_path, length):
    book = "\n".join(stories(2000))[:length].strip()
    (tmp_path / "a.txt").write_text(book)
    (before, after), (passage,) = sides(tmp_path)
    assert before + passage + after == book
    assert 0.02 <= len(passage) / length <= 0.031


def test_the_tokenizer_never_sees_validation_text(tmp_path, monkeypatch):
    path, seen = write_stories(tmp_path / "a.txt", seed=5), []
    monkeypatch.setattr("bertgpt.data.tokenizers.training.sample", lambda documents, _: seen.extend(documents) or seen)
    assert make_job("gpt", path).data.tokenizer
    assert seen == sides(path)[0]


@pytest.mark.slow
def test_builtin_is_prose():
    text = "\n".join(Source("builtin").documents())
    assert len(text) > 500_000
    assert "Return the number of" in text and ">>>" not in text
