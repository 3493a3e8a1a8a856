"""What is no label, no row or no plain number in the files that people have."""

import gzip

import pytest
from helpers import write_jsonl

from bertgpt import UserError
from bertgpt.data.sources import Source
from bertgpt.data.tables import reading, texts
from bertgpt.data.tables.columns import Wanted
from bertgpt.tasks import LABELLED


@pytest.fixture
def labels(tmp_path):
    def of(content, task="classify", name="a.csv", **asked):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return [example.label for example in LABELLED[task]().read(Wanted([str(tmp_path / name)], **asked))]

    return of


def table(values, delimiter=","):
    rows = [("text", "label"), *((f"the film number {number}", value) for number, value in enumerate(values))]
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("marker", ["NA", "#N/A", "NaN", "#DIV/0!", "NULL", "#WERT!", "-"])
def test_a_missing_label_is_dropped_and_counted(labels, capsys, marker):
    assert labels(table(["good", marker, "bad"])) == ["good", "bad"]
    assert labels(table(["1.5", marker, "2"]), "regress") == [1.5, 2]
    assert capsys.readouterr().err.count("dropped 1 of 3 rows") == 2


@pytest.mark.parametrize(
    "values, kept",
    [
        ("0 1 2 -1", "0 1 2"),
        ("yes no -1", "yes no"),
        ("1 -1", "1 -1"),
        ("-1 0 1", "-1 0 1"),
        ("-2 -1 0 1", "-2 -1 0 1"),
    ],
)
def test_minus_one_is_a_class_only_in_a_scale(labels, values, kept):
    assert labels(table(values.split())) == kept.split()


@pytest.mark.parametrize("odd", ["(1)", "\u22121", "2E+00"])
def test_a_number_in_another_format_is_no_class_in_silence(labels, capsys, odd):
    assert labels(table(["0", "1", "2", odd]))[-1] == odd
    assert f"{odd!r} is taken for another class" in capsys.readouterr().err


def test_the_models_classes_or_the_flag_settle_a_doubt(labels):
    assert labels(table(["0", "1", "-1"]), classes=["0", "1"]) == ["0", "1"]
    assert labels(table(["0", "1", "-1"]), no_label="-1") == ["0", "1"]
    continents = ["EU", "NA", "AS"]
    with pytest.raises(UserError, match="--no-label"):
        labels(table(continents))
    assert labels(table(continents), no_label="") == continents
    assert labels(table(["none", "mild", "severe"])) == ["none", "mild", "severe"]


def test_a_repeated_header_and_a_total_are_no_examples(labels, capsys):
    twice = table(["1", "2"]) + table(["2", "4"]).replace("text,label", "Text,Label")
    assert labels(twice + "Total,9\n", "regress") == [1, 2, 2, 4]
    assert "skipped 2 row(s)" in capsys.readouterr().err
    assert labels(table(["1", "2"]) + "Subtotal,3\nfine,4\nTotal score,7\nAverage,2.33\n", "regress") == [1, 2, 4]
    assert labels(table(["1", "2"]) + "Colgate Total,4.2\nmean,1.2\n", "regress") == [1, 2, 4.2, 1.2]
    assert labels(table(["1", "2"]) + "Total,40\n", "regress") == [1, 2, 40]
    assert "'Total' is kept as an example" in capsys.readouterr().err


@pytest.mark.parametrize(
    "values, delimiter, expected",
    [
        (["125.000", "10.500.000", "3,5"], ";", [125_000, 10_500_000, 3.5]),
        (["125.000", "10.500.000"], ";", [125_000, 10_500_000]),
        (["1.234,5", "1 234,5"], ";", [1234.5, 1234.5]),
        (["1'234.5", "\u22122"], ";", [1234.5, -2]),
        (["125.000", "0.5"], ",", [125, 0.5]),
    ],
)
def test_thousands_and_decimal_commas(labels, values, delimiter, expected):
    assert labels(table(values, delimiter), "regress") == expected


def test_another_column_shows_what_a_point_means(labels):
    content = "text;label;share\na small flat;125.000;0,5\na large house;480.000;0,25\n"
    assert labels(content, "regress") == [125_000, 480_000]
    assert labels('text,score,refs\na b,1.250,"3,4"\nc d,2.375,"1,2"\n', "regress") == [1.25, 2.375]


@pytest.mark.parametrize(
    "content",
    [
        "text,labels\na wet and gusty day,rain|wind\na calm day,\na wet day,rain\n",
        "text,labels\na wet and gusty day,\"['rain', 'wind']\"\na calm day,[]\na wet day,['rain']\n",
        "text,labels\na wet and gusty day,['rain' 'wind']\na calm day,[]\na wet day,{'rain'}\n",
        'text,labels\na wet and gusty day,"c(""rain"", ""wind"")"\na calm day,\na wet day,rain\n',
        "id,text,rain,wind\n7,a wet and gusty day,1,1\n8,a calm day,0,0\n9,a wet day,1,0\n",
    ],
)
def test_the_layouts_of_several_labels(labels, content):
    assert labels(content, "multilabel") == [["rain", "wind"], [], ["rain"]]


def test_several_labels_with_some_missing_or_wrong(labels):
    multi_hot = 'text,labels\na b,"[1, 0]"\nc d,\ne f,"[-1, -1]"\ng h,"[0, 1]"\n'
    assert labels(multi_hot, "multilabel") == [["0"], ["1"]]
    with_null = '{"text": "a b", "labels": null}\n{"text": "c d", "labels": []}\n{"text": "e", "labels": ["x"]}\n'
    assert labels(with_null, "multilabel", "a.jsonl") == [[], ["x"]]
    flags = "text,joy,fear\na b,1,0\nc d,0,1\ne f,1,1\ng h,0,2\n"
    with pytest.raises(UserError, match="'fear' must be 0 or 1"):
        labels(flags, "multilabel")
    assert labels(flags, "multilabel", label="joy") == [["joy"], [], ["joy"], []]


def test_words_and_tags_that_numpy_wrote_as_text(labels):
    assert labels("tokens,tags\n['Bo' 'Ki' 'ran'],['B-PER' 'I-PER' 'O']\n", "tag") == [["B-PER", "I-PER", "O"]]


def test_texts_without_a_header(tmp_path):
    def read(content):
        (tmp_path / "a.csv").write_text(content, encoding="utf-8")
        return texts.read(str(tmp_path / "a.csv"), None, None)

    sentences = ["Good film", "Nice, but long", "So, so", "Well, fine"]
    assert read("\n".join(sentences)) == sentences
    assert read("1,a fine film\n2,a dull one\n3,so so\n") == ["a fine film", "a dull one", "so so"]
    with pytest.raises(UserError, match="--text"):
        read("".join(f"https://example.com/{number},新闻{number}\n" for number in range(5)))


def test_a_list_of_labels_points_to_its_task(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "a wet day", "label": ["rain", "wind"]}])
    with pytest.raises(UserError, match="--task multilabel"):
        LABELLED["classify"]().read(Wanted([str(data)]))


def test_a_table_gives_its_texts_and_not_its_lines(cli, trained, tmp_path):
    both = ["The cat purrs, at bodega.", "The dog\nbarks."]
    (tmp_path / "a.csv").write_text(f'id,text\n1,"{both[0]}"\n2,"{both[1]}"\n')
    assert list(Source(str(tmp_path / "a.csv")).documents()) == both
    from_file = cli.json("embed", trained("gpt"), "--input", tmp_path / "a.csv", "--text=text")
    assert from_file == cli.json("embed", trained("gpt"), *both)


@pytest.mark.parametrize("limit, message", [("MOST_LINES", "20 lines"), ("MOST_CELLS", "20 cells")])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(reading, limit, 20)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table(["0", "1"] * 15).encode()))
    with pytest.raises(UserError, match=message):
        LABELLED["classify"]().read(Wanted([str(tmp_path / "a.csv.gz")]))
