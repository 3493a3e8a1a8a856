"""Labelled files as people save them."""

import contextlib
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_jsonl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bertgpt import UserError
from bertgpt.data import tokenizers
from bertgpt.data.tables import templates
from bertgpt.data.tables.columns import Wanted
from bertgpt.evaluate import Options, questions
from bertgpt.tasks import LABELLED
from bertgpt.utils import sheets

ROWS = [
    ("a fine film, truly", "good"),
    ('he said "no" twice', "bad"),
    ("Élan; and wit", "good"),
    ("so very dull", "bad"),
]
PLAIN = "".join(f"{text}\t{label}\n" for text, label in ROWS)
QUOTED = 'text,label\n"a fine film, truly",good\n"he said ""no"" twice",bad\nÉlan; and wit,good\nso very dull,bad\n'


@pytest.fixture
def read(tmp_path):
    def examples(content, name="a.csv", task="classify", **asked):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = LABELLED[task]().read(Wanted([str(tmp_path / name)], **asked))
        return [(*example.texts, example.label) for example in found]

    return examples


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", QUOTED),
        ("a.txt", QUOTED),
        ("a.csv", "\ufeff" + QUOTED.replace("\n", "\r\n")),
        ("a.csv", QUOTED.encode("utf-16")),
        ("a.csv.gz", gzip.compress(QUOTED.encode(), mtime=0)),
        ("a.csv", "Reviews, as exported in May\n\n" + QUOTED + ",\n\n"),
        ("a.csv", "Reviews,\n" + QUOTED.replace("text,label", " Review , SENTIMENT")),
        ("a.csv", QUOTED.replace("text,label", "opinion,verdict")),
        ("a.csv", QUOTED.partition("\n")[2]),
        ("a.csv", QUOTED.replace("Élan", "text,label\nÉlan")),
        (
            "a.csv",
            "sep=;\nLabel;Text\ngood;a fine film, truly\n"
            'bad;he said "no" twice\ngood;"Élan; and wit"\nbad;so very dull',
        ),
        ("a.tsv", PLAIN),
        ("a.csv", "sentence\tlabel\n" + PLAIN),
        ("a.tsv", "sentence\tlabel\n" + PLAIN.replace('he said "no" twice', '"he said ""no"" twice"')),
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "Text": text, "label": label}) for text, label in ROWS)),
        ("a.json", json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=2)),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_every_way_of_saving_a_table_gives_the_same_examples(read, name, content):
    assert read(content, name) == ROWS


def test_stray_quotes_join_no_rows_and_real_ones_keep_their_line_breaks(read):
    assert read('text\tlabel\n"An opening\t1\nand a close"\t0\n', "a.tsv") == [
        ('"An opening', "1"),
        ('and a close"', "0"),
    ]
    assert read('text\tlabel\n"Two\nlines"\t1\nOne\t0\n', "a.tsv") == [("Two\nlines", "1"), ("One", "0")]
    assert read('text,label\n"Yes, two\nlines, here",1\nOne,0.0\n') == [("Yes, two\nlines, here", "1"), ("One", "0")]


def test_a_class_with_a_usual_column_name_is_no_header(read):
    rows = [("is it on", "question"), ("turn it on", "order"), ("is it off", "question"), ("turn it off", "order")]
    assert read("".join(f"{text},{label}\n" for text, label in rows)) == rows


def test_numbers_are_read_in_either_convention_and_doubt_is_refused(read):
    assert read("text;score\nso so;3,5\nfine;1.200,25\n", task="regress") == [("so so", 3.5), ("fine", 1200.25)]
    assert read('text,score\nso so,"1,200.5"\nfine,-2e1\n', task="regress") == [("so so", 1200.5), ("fine", -20)]
    with pytest.raises(UserError, match=r"line 2: the comma in 1,200 could be"):
        read("text;score\nso so;1,200\nfine;3\n", task="regress")
    with pytest.raises(UserError, match=r"line 3: 'good' is not a number"):
        read("text;score\nso so;1\nfine;good\n", task="regress")


def test_the_choice_of_columns_and_the_dropped_rows_are_shown(read, capsys):
    found = read("id,Premise,Hypothesis,Gold Label\n1,a b,c d,yes\n2,e f,g h,\n3,,i j,no\n")
    said = capsys.readouterr().err
    assert found == [("a b", "c d", "yes")]
    assert (
        "'Premise', 'Hypothesis'; label: column 'Gold Label'" in said and "dropped 2 of 3" in said and "line 3" in said
    )
    assert read("x,y,z\na,b,c\n", text="Z,1", label="y") == [("c", "a", "b")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,comment,label\na b,c d,1\n", "'review' or 'comment' could be the text.*--text"),
        ("a.csv", "text,topic,emotion\na b,c,d\n", "'topic' or 'emotion' could be the label.*--label"),
        ("a.csv", "text,label\nfine,1\nwell, no,0\nbad,0\n", "line 3: 3 cells"),
        ("a.csv", 'text,label\nfine,1\n"well, no,0\nbad,0\n', "line 3: a quote is not closed"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "\n", "is empty"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": oops}\n', "line 2: not JSON"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1: a label must be one value"),
        ("a.json", "[" * 100_000, "too deeply nested"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', "not in SQuAD's layout"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(content, name)


def test_a_file_past_the_limit_is_refused_while_it_is_unpacked(read, monkeypatch):
    monkeypatch.setattr("bertgpt.data.readers.LARGEST", 10_000)
    with pytest.raises(UserError, match="under 10,000 characters"):
        read(gzip.compress(b"a b,1\n" * 10**6), "a.csv.gz")


def test_parquet_gives_its_classes_their_names(read, tmp_path):
    notes = {"info": {"features": {"label": {"names": ["bad", "good"]}}}}
    table = pa.table(
        {"text": [text for text, _ in ROWS], "label": [1, 0, 1, 0]}, metadata={"huggingface": json.dumps(notes)}
    )
    pq.write_table(table, tmp_path / "b.parquet")
    assert read((tmp_path / "b.parquet").read_bytes(), "a.parquet") == ROWS


@pytest.mark.parametrize(
    "content",
    [
        "#go\tO\nNew\tB-LOC\nYork\tI-LOC\n\t\n#\tO\n",
        "token\ttag\r\n#go\tO\r\nNew\tB-LOC\r\nYork\tI-LOC\r\n\r\n\r\n#\tO",
        "-DOCSTART- -X- -X- O\n\n#go VB B-VP O\nNew NNP B-NP B-LOC\nYork NNP I-NP I-LOC\n\n# # O O\n",
        "# sent_id = 1\n1\t#go\tO\t-\t-\n2\tNew\tB-LOC\t-\tx\n3\tYork\tI-LOC\t-\tx\n\n# text = #\n1\t#\tO\t-\t-\n",
    ],
)
def test_conll_in_its_several_layouts(read, content):
    assert read(content, "a.conll", "tag") == [("#go", "New", "York", ["O", "B-LOC", "I-LOC"]), ("#", ["O"])]


def test_conllu_gives_parts_of_speech_without_its_contractions(read):
    lines = [
        f"{n}\t{word}\t_\t{tag}" + "\t_" * 6
        for n, word, tag in (("1-2", "du", "_"), (1, "de", "ADP"), (2, "le", "DET"))
    ]
    assert read("# text = du\n" + "\n".join(lines), "a.conllu", "tag") == [("de", "le", ["ADP", "DET"])]


def test_squad_and_its_flat_forms_agree(read, tmp_path):
    context = "A cat saw a cat."
    asked = [
        {
            "question": " Who was seen?",
            "answers": [{"text": "cat", "answer_start": 11}, {"text": "a cat", "answer_start": 10}],
        },
        {"question": "When?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "saw"}]},
    ]
    nested = json.dumps({"version": "2", "data": [{"paragraphs": [{"context": context, "qas": asked}]}]})
    flat = [
        {
            "question": "Who was seen?",
            "context": context,
            "answers": {"text": ["cat", "a cat"], "answer_start": [12, 10]},
        },
        {"question": "When?", "context": context, "answers": {"text": [], "answer_start": []}},
    ]
    expected = [("Who was seen?", context, (["cat", "a cat"], 12)), ("When?", context, ([], -1))]
    assert (
        read(nested, "a.json", "qa") == read(write_jsonl(tmp_path / "b", flat).read_text(), "a.jsonl", "qa") == expected
    )


def test_parallel_files_line_up_or_are_refused(read, tmp_path, capsys):
    (tmp_path / "a.de").write_text("Ja, gut\n\nEin\tTab\nNein, danke\nAus, vorbei\n")
    source = "Yes, fine\nLost, alas\nA tab\nNo, thanks\nOut, over\n"
    assert read(source, "a.en", "text2text")[:2] == [("Yes, fine", ["Ja, gut"]), ("A tab", ["Ein\tTab"])]
    assert "dropped 1 of 5" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"a\.de has 5 lines and .*a\.en has 6"):
        read(source + "More\n", "a.en", "text2text")


def test_contrastive_keeps_only_the_pairs_that_match(read):
    assert read("sentence1,sentence2,label\na b,c d,entailment\ne f,g h,not_entailment\n", task="contrastive") == [
        ("a b", "c d", None)
    ]


def test_a_label_is_the_same_however_its_accents_are_encoded(read):
    assert read("text,label\na b,caf\u00e9\nc d,cafe\u0301\n") == [("a b", "café"), ("c d", "café")]


def test_templates_and_sheets_keep_text_as_text():
    assert templates.fill(templates.unescape(r"{{{a}}}\n{b} {a} {c[0]}"), ["{b}", "\\n"]) == "{{b}}\n\\n {b} {c[0]}"
    written = sheets.delimited([{"text": "=1+1", "label": "-1", "score": -0.5}, {"text": '@a, "b"', "more": ["=x"]}])
    assert written.decode().splitlines() == ["text,label,score,more", "'=1+1,-1,-0.5,", '"\'@a, ""b""",,,"[""=x""]"']


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("task", "counts"),
    [
        ("classify", {"sst2/train.tsv": 67_349, "sst2/dev.tsv": 872, "rte/train.tsv": 2490, "rte/dev.tsv": 277}),
        (
            "classify",
            {"cola/in_domain_train.tsv": 8551, "cola/in_domain_dev.tsv": 527, "cola/out_of_domain_dev.tsv": 516},
        ),
        ("regress", {"stsb/train.tsv": 3749, "stsb/dev.tsv": 625}),
        (
            "tag",
            {
                "wnut17/wnut17train.conll": 3394,
                "wnut17/emerging.dev.conll": 1009,
                "wnut17/emerging.test.annotated": 1287,
            },
        ),
        ("tag", {"uner-en-ewt/en_ewt-ud-dev.iob2": 2001, "uner-en-ewt/en_ewt-ud-test.iob2": 2077}),
        ("qa", {"squad/train-part-v1.1.json": 11_877, "xquad/xquad.en.json": 1190}),
        ("text2text", {"multi30k/train.en": 29_000, "multi30k/val.en": 1014, "multi30k/test_2016_flickr.en": 1000}),
        ("text2text", {"scitldr/train.jsonl": 1992, "scitldr/dev.jsonl": 619}),
        ("text2text", {"ntrex/newstest2019-src.eng.txt ntrex/newstest2019-ref.jpn.txt": 1997}),
        ("contrastive", {"xquad/xquad.en.json": 1190, "multi30k/val.en": 1014}),
        (
            "choice",
            {"piqa/valid.jsonl": 1838, "codah/full_data.tsv": 2776, "rte/dev.tsv": 277, "cola/in_domain_dev.tsv": 527},
        ),
        ("last-word", {"lambada/lambada_test.jsonl": 5153}),
    ],
)
def test_the_public_sets_load_as_they_stand(real_data, task, counts):
    for names, count in counts.items():
        options = Options(task, [str(real_data / name) for name in names.split()])
        found = (
            LABELLED[task]().read(options.wanted)
            if task in LABELLED
            else questions.read(options.wanted, options, tokenizers.plain_bytes()).each
        )
        assert len(found) == count, names
        if task == "classify":
            assert len({example.label for example in found}) == 2
            assert len(found[0].texts) == 1 + ("rte" in names) and " " in found[0].texts[0]


@pytest.mark.parametrize(("name", "between"), [("a.csv", ","), ("a.tsv", "\t")])
def test_two_stray_quotes_swallow_none_of_the_rows_between_them(read, name, between):
    rows = [
        ("text", "label"),
        ('"an opening', "1"),
        *[(f"row {n}", f"{n % 2}") for n in range(12)],
        ("short",),
        ('of 12"', "0"),
    ]
    assert read("".join(between.join(row) + "\n" for row in rows), name) == [row for row in rows[1:] if row[1:]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Sentence #,Word,POS,Tag\nSentence: 1,New,X,B-LOC\n,York,X,I-LOC\nSentence: 2,Go,X,O\n,on,X,O\n"),
        ("a.tsv", "New York\tB-LOC I-LOC\nGo on\tO O\n"),
        ("a.csv", "tokens,tags\n\"['New', 'York']\",\"['B-LOC', 'I-LOC']\"\n\"['Go', 'on']\",\"['O', 'O']\"\n"),
    ],
)
def test_tags_in_tables(read, name, content):
    assert read(content, name, "tag") == [("New", "York", ["B-LOC", "I-LOC"]), ("Go", "on", ["O", "O"])]


def test_numbers_that_stand_for_unknown_classes_are_refused(read):
    with pytest.raises(UserError, match=r"task\.labels"):
        read('{"tokens": ["a", "b"], "ner_tags": [1, 0]}', "a.jsonl", "tag")
    with pytest.raises(UserError, match="which marks a match"):
        read("premise,hypothesis,label\na,b,0\nc,d,1\ne,f,2\n", task="contrastive")


def test_a_source_is_not_taken_for_a_target_nor_a_comma_for_a_second_column(read, tmp_path):
    assert read("german,text\nJa gut,Yes fine\n", task="text2text") == [("Yes fine", ["Ja gut"])]
    (tmp_path / "b.csv").write_text("text\ngood, but slow\nbad, and long\n")
    found = LABELLED["classify"]().read(Wanted([str(tmp_path / "b.csv")]), labelled=False)
    assert [example.texts for example in found] == [("good, but slow",), ("bad, and long",)]


PIECES = [
    *"text label score question context answers tokens tags source target goal sol1 sol2 data paragraphs qas".split(),
    *'\t \n , ; " { } [ ] : # 0 1 2,5 O B-X null é'.split(" "),
    *(" ", "\r", "\x00", '"text": ', '"label": ', '"a b"', "\n\n", "sep=;\n"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(PIECES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(PIECES[:16]), inner, max_size=6),
    max_leaves=14,
)
RECORDS = st.lists(st.fixed_dictionaries(dict.fromkeys(("question", "context", "label"), VALUES)) | VALUES, max_size=3)


@settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
    | RECORDS.map(lambda rows: "\n".join(map(json.dumps, rows))),
    st.sampled_from(["a.csv", "a.tsv", "a.txt", "a.jsonl", "a.parquet"]),
)
def test_any_text_gives_examples_or_one_message(read, tmp_path, content, name):
    for task in LABELLED:
        with contextlib.suppress(UserError):
            assert read(content, name, task)
    for task in ("choice", "last-word"):
        with contextlib.suppress(UserError):
            options = Options(task, (str(tmp_path / name),))
            assert questions.read(options.wanted, options, tokenizers.plain_bytes()).each
