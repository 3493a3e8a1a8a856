"""Each reader, on a good file with seeded damage, gives a result or a `UserError`."""

import contextlib
import copy
import gzip
import io
import json
import random
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import google_crc32c
import pyarrow.parquet
import pytest
import safetensors.numpy
import zstandard
from helpers import released
from tokenizers import Tokenizer

from bertgpt import UserError, config
from bertgpt.checkpoints import exports, formats
from bertgpt.cli import common
from bertgpt.data import corpus, readers, tfds, tokenizers, writing
from bertgpt.data.sources import Source
from bertgpt.data.tables.columns import Wanted
from bertgpt.evaluate import Options, questions
from bertgpt.model import cost
from bertgpt.model.transformer import Transformer
from bertgpt.study import experiment, sweep
from bertgpt.study.report import Report
from bertgpt.study.scaling import reading as ladders
from bertgpt.tasks import LABELLED
from bertgpt.training import metrics

ROWS = [{"text": f"The cat, no. {n}", "label": n % 2} for n in range(8)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
# How many damaged copies each test reads. Raise them for a longer search after changing a reader.
DAMAGED_FILES = 100
DAMAGED_TOKENIZERS = 40
DAMAGED_RECORDS = 10
RESHAPED_RECORDS = 35
ODD = [None, True, -1, 0, 1.5, 2**70, float("nan"), "", "../x", [], [None], {}, {"a": 1}]


def parquet(rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO(), **options)
    return content.getvalue()


def tf_record(content):
    def checked(part):
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(content))) + checked(content)


def damaged(content, count):
    draw = random.Random(0)
    for _ in range(count):
        found = bytearray(content)
        for _ in range(draw.randint(1, 3)):
            at, source = (draw.randrange(len(found) + 1) for _ in range(2))
            new = draw.choice(
                [b"", draw.randbytes(1), draw.randbytes(4), found[source : source + 9], b'"', b"\n", b"[" * 3000]
            )
            found[at : at + draw.choice([0, len(new), 1, 10**9 * (draw.random() < 0.3)])] = new
        yield bytes(found)


def reshaped(record, count):
    """Still JSON, with one value missing or of another kind."""
    draw = random.Random(0)
    for _ in range(count):
        parent = found = copy.deepcopy(record)
        while True:
            key = draw.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key] and draw.random() < 0.7):
                break
            parent = parent[key]
        parent[key] = draw.choice(ODD)
        if draw.random() < 0.2:
            del parent[key]
        yield json.dumps(found).encode()


def survive(read, path, contents):
    def hung(*_):
        pytest.fail(f"it hangs on {path.read_bytes()[:2000]}")

    read(path)
    before = signal.signal(signal.SIGVTALRM, hung)
    refused = 0
    try:
        for content in contents:
            path.write_bytes(content)
            signal.setitimer(signal.ITIMER_VIRTUAL, 60)
            try:
                read(path)
            except UserError:
                refused += 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    return refused


def documents(path):
    return list(readers.documents(path))


def table(task):
    return lambda path: LABELLED[task]().read(Wanted([str(path)]))


def parallel(path):
    path.with_suffix(".de").write_text("Eine Katze\nEin Hund\n")
    return table("text2text")(path)


def asked(task):
    return lambda path: questions.read(Wanted([str(path)]), Options(task, (str(path),)), tokenizers.plain_bytes())


def default_config(path):
    for folder in ("c4/.config", "c4/en/1.0.0", "c4/de/1.0.0"):
        (path.parent / folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(path, path.parent / "c4/.config")
    return tfds._locate(path.parent, "c4", None, None)


SQUAD = {
    "data": [
        {
            "paragraphs": [
                {"context": "A cat", "qas": [{"question": "?", "answers": [{"text": "cat", "answer_start": 2}]}]}
            ]
        }
    ]
}
FILES = [
    ("a.txt", "The cat\n<|endoftext|>\nNaïve".encode(), documents),
    ("a.txt", "The cat\r\nNaïve".encode("utf-16"), documents),
    ("a.jsonl", JSONL, documents),
    ("a.jsonl.gz", gzip.compress(JSONL, mtime=0), documents),
    ("a.jsonl.zst", zstandard.compress(JSONL), documents),
    ("a.parquet", parquet(ROWS), documents),
    ("a.jsonl", JSONL, lambda path: common.read_texts(str(path), None, None)),
    ("a.tfrecord", tf_record(b"one") + tf_record(b"two"), lambda path: list(tfds._tf_records(path))),
    ("a.csv", b"text,label\n" + b'"The cat, too",0\nA dog,1\n' * 4, table("classify")),
    ("a.tsv", b"text\tscore\n" + b'The " cat\t0,5\nA dog\t1\n' * 4, table("regress")),
    ("a.jsonl", JSONL, table("classify")),
    ("a.parquet", parquet(ROWS), table("classify")),
    ("a.conll", b"The O\ncat B-PET\n\n" * 4, table("tag")),
    (
        "a.conllu",
        b"# text = A cat\n1\tA\ta\tDET\t_\t_\t2\tdet\t_\t_\n2\tcat\tcat\tNOUN\t_\t_\t0\troot\t_\t_\n\n" * 3,
        table("tag"),
    ),
    ("a.en", b"A cat\nA dog\n", parallel),
    ("a.jsonl", b'{"question": "A cat?", "choices": ["purrs", "barks"], "answer": 0}\n' * 3, asked("choice")),
    ("a.csv", b"text,label\n" + b"The cat,positive\nA dog,negative\n" * 3, asked("classify")),
    ("a.jsonl", JSONL, asked("last-word")),
    ("metadata.json", b'{"default_config_name": "en"}', default_config),
    ("a.json", json.dumps(SQUAD).encode(), table("qa")),
    (
        "a.csv",
        b"params,tokens,loss\n1e6,2e7,3.5\n2e6,4e7,3.1\n",
        lambda path: ladders.read([str(path)], ladders.Choice()),
    ),
    ("vocab.txt", b"[PAD]\n[UNK]\n[CLS]\n[SEP]\nthe\n##s\n", lambda path: tokenizers.find(str(path))),
]


@pytest.mark.parametrize("name, content, read", FILES, ids=[name for name, *_ in FILES])
def test_files_of_text_and_examples(tmp_path, name, content, read):
    (tmp_path / name).write_bytes(content)
    assert survive(read, tmp_path / name, damaged(content, DAMAGED_FILES))


@pytest.mark.parametrize("name", ["a.model", "a.json"])
def test_tokenizer_files(tokenizer, tmp_path, name):
    content = tokenizer.as_json().encode() if name == "a.json" else tokenizer.files()["sentencepiece.model"]
    (tmp_path / name).write_bytes(content)
    contents = list(damaged(content, DAMAGED_TOKENIZERS))
    if name == "a.json":
        contents += reshaped(json.loads(content), DAMAGED_TOKENIZERS)
    assert survive(lambda path: tokenizers.find(str(path)), tmp_path / name, contents)


def model(path):
    stored = formats.find_model(path.parent)
    return cost.parameters(Transformer(stored.arch, stored.heads))


def run(path):
    for read in (model, lambda _: config.get_config(path.parent)):
        with contextlib.suppress(UserError):
            read(path)
    return Report.of([str(path.parent)], None, None).rows()


def swept(path):
    report = Report.of(["sweep"], None, None)
    return [grid.html() for grid in (report.runs(), *report.verdicts())]


def resumed(path):
    source = experiment.find("question.py")
    sweep.check_resume(source, sweep.plan(source, {}, path.parent), path.parent, False)


def prepared(path):
    """As after a kill, so that it reads what the first try left."""
    (path.parent / corpus.MANIFEST).unlink(missing_ok=True)
    made = writing.write(path.parent, [Source("pets.csv")], tokenizers.load(Path("corpus/tokenizer").absolute()))
    assert made.manifest["documents"] == 8 and made.is_whole()


@pytest.mark.parametrize(
    "name, read",
    [
        ("run/run.json", run),
        ("run/tokenizer/bertgpt-tokenizer.json", lambda path: tokenizers.load(path.parent)),
        ("export/bertgpt-model.json", model),
        ("corpus/corpus.json", lambda path: list(corpus.documents(path.parent))),
        ("new/00000-00000.json", prepared),
        ("new/bertgpt-corpus.json", prepared),
        ("sweep/sweep.json", resumed),
        ("sweep/sweep.json", swept),
        ("sweep/slow/seed-0/result.json", swept),
        ("sweep/slow/seed-0/run.json", swept),
        ("hf/model.safetensors.index.json", model),
        ("hf/vocab.json", model),
        ("hf/merges.txt", model),
        ("hf/config.json", model),
        ("hf/generation_config.json", model),
        ("hf/tokenizer_config.json", model),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_stored_records(tmp_path, name, read, monkeypatch):
    monkeypatch.chdir(root := released(tmp_path))
    if name.startswith("hf"):
        exports.export(str(root / "export"), str(root / "hf"))
    if name.startswith("new"):
        prepared(root / name)
    if "index" in name:
        (root / "hf/model.safetensors").rename(shard := root / "hf/part-1.safetensors")
        (root / name).write_text(
            json.dumps({"weight_map": dict.fromkeys(safetensors.numpy.load_file(shard), shard.name)})
        )
    if name in ("hf/vocab.json", "hf/merges.txt"):
        Tokenizer.from_file(str(root / "hf/tokenizer.json")).model.save(str(root / "hf"))
        (root / "hf/tokenizer.json").unlink()
    content = (root / name).read_bytes()
    contents = list(damaged(content, DAMAGED_RECORDS))
    if name.endswith("json"):
        contents += reshaped(json.loads(content), RESHAPED_RECORDS)
    refused = survive(read, root / name, contents)
    # The first one's shard is made again, and a report goes on without a damaged trial.
    assert refused or name in ("new/00000-00000.json", "sweep/slow/seed-0/result.json")


def test_metrics_keep_their_whole_lines_whatever_follows(tmp_path):
    line = {"step": 1, "train/loss": 2.5}
    for tail in [*damaged(json.dumps(line).encode(), 200), *reshaped(line, 50), b"7", b"[]"]:
        (tmp_path / "metrics.jsonl").write_bytes(json.dumps(line).encode() + b"\n" + tail)
        first, *rest = metrics.read(tmp_path)
        assert first == line and all(isinstance(other["step"], int) for other in rest)


CAPPED = """
import resource, sys
from pathlib import Path
from bertgpt import UserError
from bertgpt.cli import common
from bertgpt.data import readers, tfds
from bertgpt.data.tables import reading as tables
import pyarrow.parquet

used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30 * 3 // 2,) * 2)
READERS = {
    "text": lambda path: max(map(len, readers.documents(path))),
    "table": lambda path: tables.read([str(path)], tables.Reading()),
    "input": lambda path: common.read_texts(str(path), None, None),
    "tfds": lambda path: list(tfds._tf_records(path)),
}
for case in sys.argv[1:]:
    reader, name = case.split()
    try:
        print(READERS[reader](Path(name)))
    except UserError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_input_past_each_limit_is_refused_under_a_memory_cap(tmp_path):
    """The cap is 1.5 GiB, and most of these unpack to 4."""
    megabytes = zstandard.compress(b"a" * 2**24)
    files = {
        "record.jsonl.zst": zstandard.compress(b'{"text": "') + megabytes * 256,
        "record.jsonl.gz": gzip.compress(b'{"text": "') + gzip.compress(b"a" * 2**24, 1) * 256,
        "line.txt.zst": megabytes * 8,
        "rows.csv.zst": zstandard.compress((b"a" * 2**14 + b",1\n") * 2**10) * 256,
        "nested.jsonl": b'{"text": ' + b"[" * 10**6,
        "long.tfrecord": tf_record(struct.pack("<Q", 2**40))[12:],
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 4096, ["a" * 2**20])
    pyarrow.parquet.write_table(pyarrow.table({"text": repeated}), tmp_path / "repeated.parquet", store_schema=False)
    (tmp_path / "record.parquet").write_bytes(parquet([{"text": "a" * 2**26}], compression="zstd"))
    (tmp_path / "fields.jsonl").write_text("".join(f'{{"field {n}": 0}}\n' for n in range(10**5)))
    cases = {
        "text record.jsonl.zst": "must be under 67,108,864 characters",
        "text record.jsonl.gz": "must be under 67,108,864 characters",
        "text line.txt.zst": str(readers.LONGEST_RECORD),  # Plain text is cut, and none is lost.
        "text nested.jsonl": "too deeply nested",
        "table nested.jsonl": "too deeply nested",
        "table rows.csv.zst": "must be under 536,870,912 characters",
        "input rows.csv.zst": "must be under 536,870,912 characters",
        "table repeated.parquet": "the limit is 536,870,912 bytes",
        "tfds long.tfrecord": "too large",
        "text record.parquet": "must be under 67,108,864 characters",
        "table fields.jsonl": "100,000 different fields",
    }
    done = subprocess.run([sys.executable, "-c", CAPPED, *cases], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    for (case, expected), said in zip(cases.items(), done.stdout.splitlines(), strict=True):
        assert expected in said, case


def test_counts_past_their_limits_are_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(released(tmp_path))
    Path("many.csv").write_text("text,label\n" + "".join(f"A cat,class {n}\n" for n in range(10_001)))
    for command, limit in {
        "info --config=gpt --config.model.decoder_layers=10001": "10,000",
        "info --config=gpt --config.tokenizer.vocab_size=4194304": "4,194,304",
        "sweep question.py --dry-run --seeds=10001": "10,000",
        "finetune export --task=classify --train=many.csv --valid=pets.csv --workdir=new": "10,001",
    }.items():
        assert limit in cli.refusal(*command.split())
