import gzip
import json

import pytest
import zstandard

from bertgpt import UserError
from bertgpt.data import readers

DOCUMENTS = ["Première ligne.\n\n  Indented “second”.", "Another one"]
PLAIN = "\n<|endoftext|>\n".join(DOCUMENTS) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no last newline": lambda text: text[:-1].encode(),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
}


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(filter(None, readers.documents(tmp_path / name, **options)))


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("name, text", [("a.txt", PLAIN), ("a.jsonl", JSONL), ("a.txt", JSONL), ("a.json", JSONL)])
def test_files_as_people_save_them(tmp_path, name, text, save):
    assert read(tmp_path, name, save(text)) == DOCUMENTS


@pytest.mark.parametrize("suffix, pack", [(".gz", gzip.compress), (".zst", zstandard.compress)])
def test_compressed_files(tmp_path, suffix, pack):
    packed = pack(JSONL.encode())
    assert read(tmp_path, f"a.jsonl{suffix}", packed * 2) == DOCUMENTS * 2
    with pytest.raises(UserError, match="cannot read"):
        read(tmp_path, f"b.jsonl{suffix}", packed + packed[:-9])


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_compressed_file_that_is_cut_anywhere_is_refused(tmp_path, pack):
    packed = pack(JSONL.encode())
    for size in range(4, len(packed)):
        with pytest.raises(UserError, match="cannot read"):
            read(tmp_path, "a.jsonl", packed[:size])


def test_compression_is_recognised_by_content(tmp_path):
    assert read(tmp_path, "unpacked.jsonl.gz", JSONL) == DOCUMENTS
    assert read(tmp_path, "packed.jsonl", zstandard.compress(JSONL.encode())) == DOCUMENTS


def test_zstandard_with_a_long_window(tmp_path):
    options = zstandard.ZstdCompressionParameters(window_log=28)  # One bit more than decoders allow by default.
    compressor = zstandard.ZstdCompressor(compression_params=options).compressobj()
    packed = compressor.compress(JSONL.encode()) + compressor.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 2**28
    assert read(tmp_path, "a.jsonl.zst", packed) == DOCUMENTS


def test_another_encoding_is_read_only_when_named(tmp_path):
    content = ("fine\n" + PLAIN).encode("cp1252")
    assert read(tmp_path, "a.txt", content, encoding="cp1252")[0] == "fine\n" + DOCUMENTS[0]
    with pytest.raises(UserError, match=r"a\.txt, line 2: .*data\.encoding"):
        read(tmp_path, "a.txt", content)


def test_a_code_page_leaves_utf_8_files_alone(tmp_path):
    assert read(tmp_path, "a.txt", "fine\n" + PLAIN, encoding="cp1252")[0] == "fine\n" + DOCUMENTS[0]
    assert read(tmp_path, "a.txt", "Кот\nЕё".encode("cp1251"), encoding="cp1251") == ["Кот\nЕё"]  # Line 2 is UTF-8 too.
    assert read(tmp_path, "a.txt", "猫です".encode("shift-jis"), encoding="shift-jis") == ["猫です"]
    with pytest.raises(UserError, match="utf-16-le"):
        read(tmp_path, "a.txt", PLAIN.encode("utf-16-le"))
    assert read(tmp_path, "a.txt", PLAIN.encode("utf-16-le"), encoding="utf-16-le") == DOCUMENTS


def test_a_stray_byte_of_a_code_page_does_not_garble_the_utf_8_around_it(tmp_path):
    content = "Café\n".encode() + "naïve\n".encode("cp1252") + "Zoë".encode()
    assert read(tmp_path, "a.txt", content, encoding="cp1252") == ["Café\nnaïve\nZoë"]


@pytest.mark.parametrize("saved_as", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_in_a_file(tmp_path, saved_as):
    text = ("word " * 200 + "\n") * 2000 + "Café"
    assert read(tmp_path, "a.txt", text.encode(saved_as), encoding="cp1252") == [text]


@pytest.mark.parametrize(
    "content, encoding, expected",
    [
        ("one\ntwo\n".encode("utf-8-sig") + b"\xe9", "cp1252", "utf-8"),
        ("one\ntwo\n".encode("utf-16") + b"\x00\xdc", None, "utf-16"),
        (b"one\r\xe9\r\x81", "cp1252", "cp1252"),
    ],
    ids=["the mark outranks the option", "utf-16", "a gap in the code page"],
)
def test_undecodable_bytes_are_refused_with_their_line(tmp_path, content, encoding, expected):
    with pytest.raises(UserError, match=f"a.txt, line 3: this is not {expected} text"):
        read(tmp_path, "a.txt", content, encoding=encoding)


def test_an_unknown_encoding_is_refused(tmp_path):
    with pytest.raises(UserError, match="no text encoding called 'utf-9'"):
        read(tmp_path, "a.txt", PLAIN, encoding="utf-9")


def test_a_broken_first_record_is_not_taken_for_plain_text(tmp_path):
    with pytest.raises(UserError, match="line 1: not JSON"):
        read(tmp_path, "a.txt", JSONL[:20] + "\n" + JSONL)


def test_the_text_field(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"Content": "x"}\n{"Content": ""}\n{}\n{"Content": null}') == ["x"]
    assert read(tmp_path, "a.jsonl", '{"text": "x", "story": "y"}', field="story") == ["y"]


def test_separators(tmp_path):
    assert read(tmp_path, "a.txt", "one<|endoftext|>two<|endoftext|><|endoftext|>") == ["one", "two"]
    assert read(tmp_path, "wiki_00", '<doc id="1">\none\n</doc>\n<doc id="2">\ntwo\n</doc>\n') == ["one", "two"]
    assert read(tmp_path, "a.jsonl", '{"text": "one<|endoftext|>two"}') == ["one<|endoftext|>two"]


def test_a_huge_plain_document_is_cut_at_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "LONGEST_DOCUMENT", 10)
    assert read(tmp_path, "a.txt", "aaaa\nbbbb\ncccc\ndddd\n") == ["aaaa\nbbbb\ncccc", "dddd"]


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"text": "a"}\n\n{"text": "b\n', "line 3: not JSON"),
        ('{"text": "a"}\n[1]\n', "line 2: not a JSON object"),
        ('{"story": "a", "id": 1}\n', "line 1: no field 'text' among 'story', 'id'"),
        ('{"text": "a"}\n{"body": "a"}\n', "line 2: no field 'text'"),
        ('{"text": ["a"]}\n', "line 1: field 'text' holds list"),
        ("[" * 100_000, "line 1: not JSON"),
        (b"\x89PNG\0\0", "binary file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_record_names_its_file_and_line(tmp_path, content, message):
    with pytest.raises(UserError, match=f"a.jsonl.*{message}"):
        read(tmp_path, "a.jsonl", content)
