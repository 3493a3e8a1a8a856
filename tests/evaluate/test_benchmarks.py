"""The well-known benchmarks, on invented rows in their published layouts."""

import csv
import json
import math
from pathlib import Path

import pytest
from helpers import write_jsonl

from bertgpt import UserError
from bertgpt.evaluate import Options, questions


def arc(question, texts, keys, answer):
    return {"id": "x", "question": question, "choices": {"text": texts, "label": list(keys)}, "answerKey": answer}


def hellaswag(activity, first, second, endings, label):
    row = {"ind": 4, "activity_label": activity, "ctx_a": first, "ctx_b": second, "ctx": f"{first} {second}"}
    return row | {"endings": endings, "source_id": "wikihow~1", "split": "val", "label": label}


def winogrande(sentence, first, second, answer):
    return {"sentence": sentence, "option1": first, "option2": second, "answer": answer}


# By the harness's task file, as the hub has them.
ROWS = {
    "arc/arc_easy": [
        arc("Which one purrs?", ["a dog", "a cat", "an owl", "a cow"], "ABCD", "B"),
        arc("How many legs has an owl?", ["4", "1", "2", "3"], "1234", "3"),
        arc("Which one roars?", ["The lion.", "The frog.", "The cat."], "123", "1"),
    ],
    "mmlu/default/mmlu_high_school_biology": [
        {"question": " What is 2 + 2? ", "subject": "high_school_biology", "choices": list("3456"), "answer": 1},
        {"question": "Who hoots?", "subject": "high_school_biology", "choices": ["a", "b c", "d", "owl"], "answer": 3},
    ],
    "winogrande/default": [
        winogrande("The cat chased the frog because _ was hungry.", "the cat", "the frog", "1"),
        winogrande("Bo thanked Ki, since _'s owl had come back.", "Bo", "Ki", "2"),
        winogrande("The loud one of the two was _.", "the lion", "the cow", "1"),
    ],
    "hellaswag/hellaswag": [
        hellaswag("Walking a dog", "A man holds a lead.", "the dog", ["barks.", "moos.", "flies.", "reads."], "0"),
        hellaswag("Pets", "[header] How to feed a cat [title] Wait.", "", ["[step] Go.", "a [title] b", "c", "d"], "2"),
    ],
    "piqa/piqa": [
        {"goal": "To calm a cat,", "sol1": "stroke it.", "sol2": "bark at it.", "label": 0},
        {"goal": "How do you call an owl?", "sol1": "Moo ", "sol2": " Hoot", "label": 1},
    ],
    "super_glue/boolq/default": [
        {"question": "do cats purr", "passage": "Cat -- It purrs at home.", "idx": 0, "label": 1},
        {"question": "do owls moo", "passage": "The owl hoots.", "idx": 1, "label": 0},
    ],
}


@pytest.fixture
def read(tokenizer):
    def each(path, **options):
        asked = Options("choice", [str(path)], **options)
        return questions.read(asked.wanted, asked, tokenizer).each

    return each


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.torch
@pytest.mark.parametrize("name", ROWS)
def test_each_choice_has_the_harnesss_log_probability(cli, trained, tmp_path, monkeypatch, name):
    """The harness runs its own task file, on the exported model in `transformers`."""
    for variable, value in {"HF_DATASETS_OFFLINE": 1, "HF_UPDATE_DOWNLOAD_COUNTS": 0}.items():
        monkeypatch.setenv(variable, str(value))
    lm_eval = pytest.importorskip("lm_eval")
    pytest.importorskip("accelerate")
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks._yaml_loader import load_yaml

    cli("export", trained("modern_gpt"), "--out", tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS[name])
    task = load_yaml(Path(lm_eval.__file__).with_name("tasks") / f"{name}.yaml")
    task = {key: value for key, value in task.items() if not key.endswith("_split")}
    task |= {"dataset_path": "json", "dataset_name": None, "test_split": "train"}
    task["dataset_kwargs"] = {"data_files": str(data), "cache_dir": str(tmp_path / "cache")}
    peer = HFLM(str(tmp_path / "model"), device="cpu", dtype="float32")
    theirs = lm_eval.evaluate(peer, {"it": ConfigurableTask(config=task)}, bootstrap_iters=0)
    (samples,) = theirs["samples"].values()
    (metrics,) = theirs["results"].values()

    ours = cli.json("eval", tmp_path / "model", "--task=choice", "--data", data, "--predictions", tmp_path / "a.jsonl")
    found = [json.loads(line)["log_probabilities"] for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    expected = [[log_p for log_p, _ in sample["filtered_resps"]] for sample in samples]
    gap = max(abs(a - b) for row in zip(found, expected, strict=True) for a, b in zip(*row, strict=True))
    print(f"parity {name}: {gap:.1e}")
    assert gap < 1e-3
    assert ours["metrics"]["accuracy"] == pytest.approx(metrics["acc,none"])


@pytest.mark.parametrize(
    ("name", "chance", "right_answers"),
    [
        ("arc/arc_easy", (1 / 4 + 1 / 4 + 1 / 3) / 3, " a cat 2 The lion."),
        ("winogrande/default", 1 / 2, " was hungry. 's owl had come back. ."),
        ("super_glue/boolq/default", 1 / 2, " yes no"),
    ],
)
def test_chance_is_each_questions_own_and_bytes_are_those_scored(cli, trained, tmp_path, name, chance, right_answers):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS[name])
    asked = trained("gpt"), "--task=choice", "--data", data, "--predictions", tmp_path / "a.jsonl"
    found = cli.json("eval", *asked)["metrics"]
    assert found["chance"] == pytest.approx(chance)
    assert found["centred"] == pytest.approx((found["accuracy"] - chance) / (1 - chance))

    nats = 0
    for row in map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()):
        nats -= row["log_probabilities"][{"no": 0, "yes": 1}.get(row["expected"], row["expected"])]
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(right_answers))


def test_an_arc_answer_is_one_of_its_own_rows_keys(read, tmp_path):
    rows = ROWS["arc/arc_easy"]
    makers = []
    for row in rows:
        options = [{"text": text, "label": key} for text, key in zip(*row["choices"].values(), strict=True)]
        makers.append(row | {"question": {"stem": row["question"], "choices": options}})
        del makers[-1]["choices"]
    found = read(write_jsonl(tmp_path / "hub.jsonl", rows))
    assert [question.answer for question in found] == [1, 2, 0]
    assert read(write_jsonl(tmp_path / "makers.jsonl", makers)) == found


@pytest.mark.parametrize("options", [["3", "4", "5", "6"], ["red", "a pale blue", "green", "a very dark grey"]])
def test_mmlus_csv_has_four_options_however_short(read, tmp_path, options):
    rows = [[f"Which is number {number}?", *options, letter] for number, letter in enumerate("BACD")]
    found = read(write_csv(tmp_path / "high_school_biology_test.csv", rows))
    hub = [
        {"question": row[0], "subject": "high_school_biology", "choices": options, "answer": "ABCD".index(row[-1])}
        for row in rows
    ]
    assert found == read(write_jsonl(tmp_path / "hub.jsonl", hub))
    assert [question.answer for question in found] == [1, 0, 2, 3]
    assert f"\nD. {options[3]}\nAnswer:" in found[0].prompt and "about high school biology" in found[0].heading


def test_boolq_as_its_makers_have_it(read, tmp_path):
    hub = ROWS["super_glue/boolq/default"]
    makers = [
        {"question": x["question"], "title": "A", "answer": bool(x["label"]), "passage": x["passage"]} for x in hub
    ]
    assert read(write_jsonl(tmp_path / "makers.jsonl", makers)) == read(write_jsonl(tmp_path / "hub.jsonl", hub))


def test_winogrande_counts_from_1_whatever_its_answers(read, tmp_path):
    (found,) = read(write_jsonl(tmp_path / "a.jsonl", ROWS["winogrande/default"][:1]))
    assert (found.answer, found.after, found.scores_rest) == (0, " was hungry.", True)


def test_a_doubtful_layout_names_the_flag_that_settles_it(read, tmp_path):
    rows = [["question", "choice1", "choice2", "choice3", "answer"], ["Who purrs?", "cat", "dog", "owl", 1]]
    numbered = write_csv(tmp_path / "a.csv", rows)
    with pytest.raises(UserError, match="--first-choice"):
        read(numbered)
    assert [read(numbered, first_choice=first)[0].answer for first in (0, 1)] == [1, 0]
    rows = [["question", "left", "right", "answer"], ["Who purrs?", "cat", "dog", "A"], ["Who moos?", "a", "cow", "B"]]
    with pytest.raises(UserError, match="--choices"):
        read(write_csv(tmp_path / "b.csv", rows), label="answer")


def test_a_question_after_its_choices_is_not_taken_for_one(read, tmp_path):
    rows = [["A", "the old cat", "the old dog", "Who purrs?"], ["B", "a big owl", "a big cow", "Who moos?"]]
    with pytest.raises(UserError, match="--text and --choices"):
        read(write_csv(tmp_path / "a.csv", rows))


def test_answers_that_are_both_texts_and_places_are_refused(read, tmp_path):
    data = write_csv(tmp_path / "a.csv", [["question", "A", "B", "C", "answer"], ["One and one?", 2, 1, 3, 2]])
    with pytest.raises(UserError, match="--first-choice"):
        read(data)
    assert read(data, first_choice=1)[0].answer == 1


def test_arcs_csv_with_the_options_in_its_questions_is_refused(read, tmp_path):
    rows = [["AnswerKey", "question", "category"], *([key, "Who? (A) Bo (B) Ki", "Test"] for key in "AB2")]
    with pytest.raises(UserError, match="no columns are known to hold their choices"):
        read(write_csv(tmp_path / "a.csv", rows))


@pytest.mark.parametrize("passage", ["article", "context"])
def test_a_passage_is_never_left_out(read, tmp_path, passage):
    row = {passage: "Owls hoot.", "question": "Who hoots?", "subject": "birds", "choices": ["a cat", "an owl"]}
    (found,) = read(write_jsonl(tmp_path / "a.jsonl", [row | {"answer": "an owl"}]))
    assert (found.prompt, found.answer) == ("Owls hoot.\nQuestion: Who hoots?\nAnswer:", 1)


def test_rows_without_a_gold_answer_are_dropped_or_refused(read, tmp_path, capsys):
    rows = ROWS["piqa/piqa"]
    assert len(read(write_jsonl(tmp_path / "a.jsonl", [*rows, rows[0] | {"label": -1}]))) == 2
    assert "dropped 1 of 3" in capsys.readouterr().err
    with pytest.raises(UserError, match="no gold answers"):
        read(write_jsonl(tmp_path / "b.jsonl", [row | {"label": -1} for row in rows]))


def test_the_first_example_is_shown_as_the_model_sees_it(cli, trained, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ROWS["piqa/piqa"])
    said = cli("eval", trained("gpt"), "--task=choice", "--data", data).err
    assert "Reading it as PIQA" in said and r"'Question: To calm a cat,\nAnswer:' -> ' stroke it.'" in said
