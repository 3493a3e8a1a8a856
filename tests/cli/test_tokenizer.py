import io

import pytest
import sentencepiece
import tokenizers as library
from helpers import flags, stories

from bertgpt.data import tokenizers


def test_character_bpe_learns_the_textbook_merges(cli, tmp_path):
    (tmp_path / "a.txt").write_text("low lower lowest")
    command = "tokenizer", "train", tmp_path / "a.txt", "--kind=bpe", "--out", tmp_path / "bpe"
    size = cli.json(*command, "--merges=3")["vocab_size"]
    merges = cli.json("tokenizer", "merges", tmp_path / "bpe")["results"]
    assert [(merge["left"], merge["right"]) for merge in merges] == [("l", "o"), ("lo", "w"), ("low", "e")]
    (found,) = cli.json("tokenizer", "encode", tmp_path / "bpe", "slower lowest")["results"]
    assert found["pieces"][-3:] == ["lowe", "##s", "##t"] and found["offsets"][-3:] == [[7, 11], [11, 12], [12, 13]]
    assert found["decoded"] == "slower lowest"
    assert cli.json(*command, "--merges=3")["vocab_size"] == size
    assert "another tokenizer" in cli.refusal(*command, "--merges=2")
    assert "allows only 6 merges" in cli(*command, "--merges=50", "--out", tmp_path / "all").err
    assert "either" in cli.refusal(*command)
    assert "already exists" in cli.refusal(*command, "--merges=3", "--out", tmp_path)


@pytest.mark.parametrize("kind", ["sp-bpe", "byte-bpe", "wordpiece"])
def test_a_count_of_merges_stands_for_the_size(cli, text, tmp_path, kind):
    for count in (0, 12):
        cli("tokenizer", "train", text, "--kind", kind, "--merges", count, "--out", tmp_path / str(count))
    assert len(cli.json("tokenizer", "merges", tmp_path / "12")["results"]) == 12
    assert len(cli.json("tokenizer", "encode", tmp_path / "0", "croaks")["results"][0]["ids"]) == 6


def test_pieces_are_coloured_only_on_a_terminal_and_text_cannot_steer_it(cli, tokenizer, tmp_path, monkeypatch):
    tokenizer.save(tmp_path)
    assert "\x1b" not in cli("tokenizer", "encode", tmp_path, "The cat\x1b[2J").out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = cli("tokenizer", "encode", tmp_path, "The cat\x1b[2J").out
    assert "m cat\x1b[0m" in shown and "\x1b[2J" not in shown
    assert "no merges" in cli.refusal("tokenizer", "merges", tmp_path)


def test_compare(cli, text, tmp_path):
    for kind in ("byte-bpe", "wordpiece"):
        cli("tokenizer", "train", text, "--kind", kind, "--merges=0", "--out", tmp_path / kind)
    (tmp_path / "a.txt").write_text("The cat\r\n")
    (tmp_path / "$b^$.txt").write_text("Кот cat")
    files = "--data", tmp_path / "a.txt", tmp_path / "$b^$.txt", "--plot", tmp_path / "cost.png"
    found = cli.json("tokenizer", "compare", tmp_path / "byte-bpe", tmp_path / "wordpiece", *files)["results"]
    figures = [[row[key] for key in ("tokens", "bytes_per_token", "ratio", "unknown")] for row in found]
    assert figures == [[7, 1, 1, 0], [10, 1, 10 / 7, 0], [6, 7 / 6, 1, 0], [4, 2.5, 4 / 6, 1]]
    assert (tmp_path / "cost.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options", [{}, {"model_type": "bpe", "byte_fallback": True, "vocab_size": 340}, {"eos_id": -1}]
)
def test_someone_elses_sentencepiece_model(cli, text, tmp_path, options):
    options = {"vocab_size": 70, "minloglevel": 2, "sentence_iterator": iter(stories(300))} | options
    sentencepiece.SentencePieceTrainer.train(model_writer=(model := io.BytesIO()), **options)
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    texts = [*stories(20, seed=3), "  Ｔhe  cat\tpurrs at 猫猫 </s> "]
    found = cli.json("tokenizer", "encode", tmp_path / "spiece.model", *texts)["results"]
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert [result["ids"] for result in found] == theirs.encode(texts) and found[0]["decoded"] == texts[0]
    assert "Appended" in cli("batch", *flags("t5", text, tokenizer__path=tmp_path / "spiece.model")).err


def test_an_unknown_token_never_ends_documents(tmp_path):
    backend = library.Tokenizer(library.models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    backend.add_special_tokens(["[UNK]"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert tokenizers.find(str(tmp_path / "tokenizer.json")).special.end == 2


def test_other_single_files(cli, tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    (tmp_path / "tokenizer.json").write_text(tokenizer.as_json(), "utf-8-sig")
    for name in ("sentencepiece.model", "tokenizer.json"):
        assert cli.json("tokenizer", "encode", tmp_path / name, "The é")["results"][0]["ids"] == tokenizer.encode(
            "The é"
        )
    for pieces, ids in (("the cat ##s", [3, 4, 5]), ("the cat ##s The", [6, 4, 5])):
        (tmp_path / "vocab.txt").write_text("\r\n".join(f"[UNK] [CLS] [SEP] {pieces}".split()), "utf-8-sig")
        assert cli.json("tokenizer", "encode", tmp_path / "vocab.txt", "The cats")["results"][0]["ids"] == ids
    for name in ("x.model", "x.json", "x.txt", "x.bin"):
        (tmp_path / name).write_text("{junk")
        assert name in cli.refusal("tokenizer", "encode", tmp_path / name, "a")
