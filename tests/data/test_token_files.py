import itertools
import struct

import helpers
import hub_server
import numpy as np
import pytest
import tokenizers

import bertgpt
from bertgpt.data import corpus, token_files, writing
from bertgpt.data.sources import Source
from bertgpt.utils.errors import UserError

STORIES = helpers.stories(400)


def joined(documents, before=(), after=()):
    return [token for ids in documents for token in (*before, *ids, *after)]


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<iii", magic, version, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes()


def megatron(documents, dtype="<u2", code=8):
    """Each document is two sequences, as when sentences are split."""
    sequences = [half for ids in documents for half in (ids[:3], ids[3:])]
    lengths = np.array([len(ids) for ids in sequences], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.arange(0, len(sequences) + 1, 2, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
    return {
        "a.bin": np.array(joined(sequences), dtype).tobytes(),
        "a.idx": header + lengths.tobytes() + pointers.tobytes() + bounds.tobytes(),
    }


def padded(documents, special):
    longest = max(map(len, documents))
    for ids in documents:
        padding = longest - len(ids)
        yield {
            "input_ids": [special.start, *ids, *[300] * padding],
            "attention_mask": [1] * (1 + len(ids)) + [0] * padding,
        }


def jsonl(rows):
    return "".join(f"{row}\n" for row in rows).replace("'", '"').encode()


KINDS = {
    "nanoGPT": lambda documents, special: {"a.bin": np.array(joined(documents, after=[special.end]), "<u2").tobytes()},
    "nanoGPT, pads": lambda documents, special: {
        "a.bin": np.array(joined(documents, after=[special.end, special.pad]), "<u2").tobytes()
    },
    "llm.c": lambda documents, special: {"a.bin": llm_c(joined(documents, before=[special.end]))},
    "llm.c, Llama": lambda documents, special: {"a.bin": llm_c(joined(documents, [special.start]), 20240801, 7, "<u4")},
    "Megatron": lambda documents, special: megatron([[*ids, special.end] for ids in documents]),
    "Megatron, no EOD": lambda documents, special: megatron(documents, "<i4", code=4),
    "JSONL": lambda documents, special: {"a.jsonl": jsonl({"input_ids": ids} for ids in documents)},
    "JSONL, pads": lambda documents, special: {
        "a.jsonl": jsonl({"input_ids": [*ids, special.pad]} for ids in documents)
    },
    "Parquet": lambda documents, special: {"a.parquet": hub_server.parquet(padded(documents, special))},
}


def save(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def documents(tokenizer):
    return [tokenizer.encode(story) for story in STORIES]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_corpus_of_its_text(kind, documents, tokenizer, text, tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "LONGEST_DOCUMENT", 300)
    folder = save(tmp_path / "tokens", KINDS[kind](documents, tokenizer.special))
    from_tokens = writing.write(tmp_path / "a", [Source(str(folder), held_out=0.1)], tokenizer)
    from_text = writing.write(tmp_path / "b", [Source(str(text), held_out=0.1)], tokenizer)
    assert from_tokens.manifest == from_text.manifest and from_text.manifest["valid"]


@pytest.mark.slow
def test_every_form_of_one_text_gives_one_validation_loss(cli, hub, trained, text, tmp_path):
    model = trained("gpt")
    tokenizer = helpers.make_job("gpt", text, init=model).data.tokenizer
    documents = [tokenizer.encode(story) for story in STORIES]
    hub.push("lab/text", {"train.parquet": hub_server.parquet({"text": story} for story in STORIES)})
    hub.push("lab/ids", {"train.parquet": hub_server.parquet({"input_ids": ids} for ids in documents)})
    folders = [
        save(tmp_path / str(number), make(documents, tokenizer.special)) for number, make in enumerate(KINDS.values())
    ]

    validation_losses = set()
    scores = set()
    for number, source in enumerate([text, "hf:lab/text", "hf:lab/ids", *folders]):
        flags = helpers.flags("gpt", source, steps=2, tokenizer__path=model)
        validation_losses.add(cli.json("train", *flags, "--workdir", tmp_path / f"run-{number}")["valid/loss"])
        if source != text:  # `eval` keeps the line ends around a plain file's documents.
            scores.add(cli.json("eval", model, "--task=perplexity", "--data", source, "--limit=8")["metrics"]["loss"])
    assert len(validation_losses) == len(scores) == 1


def test_ids_stay_as_they_are_even_across_the_validation_split(tokenizer, tmp_path):
    spelt_out = [token for letter in "the cat " for token in tokenizer.encode(letter)]
    ids = [*spelt_out, tokenizer.special.mask] * 10_000
    folder = save(tmp_path / "tokens", {"a.bin": np.array(ids, "<u2").tobytes()})
    made = writing.write(tmp_path / "corpus", [Source(str(folder), held_out=0.1)], tokenizer)
    (before, after), (held_out,) = (
        corpus.split(made.stream(side).read([0], 2 * len(ids))[0], tokenizer.special.end) for side in corpus.SIDES
    )
    assert joined(part[:-1] for part in (before, held_out, after)) == ids
    assert len(held_out) == pytest.approx(0.1 * len(ids), rel=0.01)


def test_megatrons_pair_has_three_names_and_its_index_is_part_of_the_key(documents, tokenizer, tmp_path, bucket):
    files = megatron(documents[:4])
    folder = save(tmp_path / "tokens", files)
    for name, content in files.items():
        (bucket / name).write_bytes(content)
    for name in (folder, folder / "a.bin", folder / "a", bucket, bucket / "a"):
        assert list(Source(str(name), tokenizer=tokenizer).documents()) == STORIES[:4]
    before = Source(str(folder)).key
    (folder / "a.idx").write_bytes(megatron([joined(documents[:4])])["a.idx"])
    assert Source(str(folder)).key != before


IDS = list(itertools.islice(itertools.cycle(range(200, 400)), 1000))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.bin": np.array(IDS, "<u4").tobytes()}, "a.bin: every second id is 0.*width"),
        ({"a.bin": np.array(IDS, "<i8").tobytes()}, "a.bin: every second id is 0.*width"),
        ({"a.bin": np.array(IDS, ">u2").tobytes()}, "a.bin: the id 51200 is outside the tokenizer"),
        ({"a.bin": np.array([*IDS, 440], "<u2").tobytes()}, "a.bin: the id 440 is outside.*440 pieces"),
        ({"a.bin": np.array(IDS, "<u2").tobytes()[:-1]}, "a.bin has 1,999 bytes"),
        ({"a.bin": llm_c(IDS)[:-2]}, "header states 1,000 ids of 16 bits"),
        ({"a.bin": llm_c(IDS, dtype="<u4")}, "another width"),
        ({"a.bin": llm_c(IDS, magic=20240522)}, "header 20240522"),
        (megatron([IDS], "<i4", code=8), "a.idx.*another width"),
        (megatron([IDS], "<f4", code=7), "a.idx states the dtype 7"),
        (megatron([IDS, [-1] * 5], "<i4", code=4), "document 2: the id -1 is outside"),
        (megatron([IDS]) | {"a.idx": megatron([IDS])["a.idx"][:-3]}, "a.idx is damaged"),
        (megatron([IDS]) | {"a.idx": b"TNTIDX\0\0"}, "not version 1"),
        ({"a.jsonl": b'{"input_ids": [300]}\n{"input_ids": [300, 70000]}'}, "line 2: the id 70000 is outside"),
        ({"a.jsonl": b'{"input_ids": [300.5]}'}, "line 1.*nor token ids"),
        ({"a.jsonl": b'{"input_ids": [[300]]}'}, "line 1.*nor token ids"),
        ({"a.jsonl": b'{"input_ids": "[300, 301]"}'}, "line 1.*nor token ids"),
        ({"a.jsonl": b'{"input_ids": [300], "attention_mask": [1, 1]}'}, "attention_mask must have"),
    ],
)
def test_a_wrong_width_or_id_is_refused_by_name(files, cause, tokenizer, tmp_path):
    with pytest.raises(UserError, match=cause):
        list(Source(str(save(tmp_path / "tokens", files)), tokenizer=tokenizer).documents())


def test_a_mask_token_that_a_task_appends_does_not_widen_the_ids(tmp_path):
    vocabulary = {f"w{number}": number for number in range(2**16 - 1)} | {"</s>": 2**16 - 1}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    backend.add_special_tokens(["</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    extended = bertgpt.load_tokenizer(tmp_path / "tokenizer.json").having(["mask"])
    np.array([7, 8, 2**16 - 1, 9], "<u2").tofile(tmp_path / "a.bin")
    documents = Source(str(tmp_path / "a.bin"), tokenizer=extended).documents()
    assert extended.vocab_size > 2**16 and [document.ids.tolist() for document in documents] == [[7, 8], [9]]


def test_a_trainers_whole_folder_gets_a_warning(documents, tokenizer, tmp_path, capsys):
    ids = np.array(joined(documents, after=[tokenizer.special.end]), "<u2").tobytes()
    folder = save(tmp_path / "nano", {"train.bin": ids, "val.bin": ids, "prepare.py": b"import tiktoken"})
    Source(f"{folder}/val.bin").checked()
    assert not capsys.readouterr().err
    Source(str(folder)).checked()
    said = capsys.readouterr().err
    assert "has val.bin among its token files" in said and "1 file(s) of text" in said


def test_token_files_need_their_tokenizer(cli, tmp_path):
    folder = save(tmp_path / "tokens", {"a.bin": llm_c(IDS)})
    assert "set tokenizer.path" in cli.refusal("train", *helpers.flags("gpt", folder), "--workdir", tmp_path / "run")


def test_text_wins_over_ids_unless_they_are_asked_for(tokenizer, tmp_path):
    row = {"text": "as written", "input_ids": tokenizer.encode("as tokenized")}
    folder = save(tmp_path / "both", {"a.jsonl": jsonl([row]), "b.bin": b"only named so"})
    assert list(Source(str(folder)).documents()) == ["as written", "only named so"]
    assert list(Source(str(folder / "a.jsonl"), "input_ids", tokenizer=tokenizer).documents()) == ["as tokenized"]
