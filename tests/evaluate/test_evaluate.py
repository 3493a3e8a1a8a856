import json
import math
import types

import numpy as np
import pytest
from helpers import labelled, logits, rows, stories, write_jsonl

import bertgpt
from bertgpt.data import tokenizers
from bertgpt.data.sources import held_out_text
from bertgpt.evaluate import Options, corpus, prompting, questions
from bertgpt.settings import Data
from bertgpt.training import metrics

ANIMALS = {x["animal"]: x["sound"] for x in labelled(60)}


def predictions(cli, tmp_path, *arguments):
    found = cli.json("eval", *arguments, "--predictions", tmp_path / "rows.jsonl")
    return found["metrics"], [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("window", "stride"), [(8, 1), (8, 3), (8, 8), (40, 20)])
def test_a_stride_scores_each_token_once(window, stride):
    cases = [case for case, _ in corpus.strided(range(30), 1, window, stride)]
    assert [label for case in cases for label in case.labels] == list(range(1, 30))
    assert all(len(c.rows[0]) <= window and [c.rows[0][at] + 1 for at in c.at] == list(c.labels) for c in cases)


def test_perplexity_weighs_every_token_the_same(cli, trained, tmp_path):
    model, text = bertgpt.load(trained("gpt")), " \n" + stories(1, seed=3)[0] + " é\n"
    (tmp_path / "a.txt").write_text(text)
    found, windows = predictions(
        cli, tmp_path, trained("gpt"), "--task=perplexity", "--data", tmp_path / "a.txt", "--window=16"
    )
    ids, nats = [model.tokenizer.special.start, *model.tokenizer.encode(text)], 0
    for place in range(1, len(ids)):
        start = max(0, place // 8 * 8 - 8)
        scores = np.array(logits(model.module, model.params, rows(model.module, (ids + [0] * 16)[start : start + 16])))
        nats -= scores[0, place - start - 1, ids[place]] - np.logaddexp.reduce(scores[0, place - start - 1])
    assert len(windows) > 2 and found["loss"] == pytest.approx(nats / (len(ids) - 1), rel=1e-4)
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-4)


def test_the_last_word_needs_every_one_of_its_tokens(cli, trained, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": "The cat purrs"}, {"text": "The cat purrszé"}, {"text": "The cat barks"}]
    )
    found, each = predictions(cli, tmp_path, trained("gpt"), "--task=last-word", "--data", data)
    assert [row["correct"] for row in each] == [True, False, False]
    assert found["perplexity"] == pytest.approx(math.exp(-np.mean([row["log_probability"] for row in each])))
    bits = -sum(row["log_probability"] for row in each) / math.log(2)
    assert found["bits_per_byte"] == pytest.approx(bits / len(" purrs purrszé barks".encode()))
    assert found["centred"] == found["accuracy"]


@pytest.mark.parametrize("recipe", ["gpt", "modern_bert"])
def test_prompting_and_pairs_find_what_the_model_knows(cli, trained, tmp_path, recipe):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": animal, "label": sound} for animal, sound in ANIMALS.items()])
    asked = trained(recipe), "--data", data, "--template", "The {text} [MASK] at bodega."
    assert cli.json("eval", *asked, "--task=classify")["metrics"]["accuracy"] == 1
    swapped = ",".join(f"{a}={b}" for a, b in zip(ANIMALS.values(), np.roll([*ANIMALS.values()], 1), strict=True))
    assert cli.json("eval", *asked, "--task=choice", "--label-words", swapped)["metrics"]["accuracy"] == 0

    pairs = [
        {"sentence_bad": "The cat barks at bodega.", "sentence_good": "The cat purrs at bodega."},
        {"sentence_bad": "The", "sentence_good": "The"},
    ]
    found = cli.json("eval", trained(recipe), "--task=pairs", "--data", write_jsonl(data, pairs))
    assert found["metrics"]["accuracy"] == 0.5  # A tie is wrong.


@pytest.mark.parametrize("recipe", ["gpt", "modern_bert", "t5"])
def test_a_choice_that_is_longer_than_the_window_is_scored_whole(cli, trained, tmp_path, recipe):
    model = bertgpt.load(trained(recipe))
    choice = " " + " ".join(stories(3))
    whole, was_cut = prompting.cases(model.subject.form, "The cat", choice, window=10_000)
    assert not was_cut
    sliding, was_cut = prompting.cases(model.subject.form, "The cat", choice, window=16)
    assert was_cut and all(len(row) <= 16 for case in sliding for row in case.rows)
    labels = [label for case in sliding for label in case.labels]
    assert len(labels) > model.arch.context and labels == [label for case in whole for label in case.labels]

    records = [{"goal": "The cat", "sol1": "purrs", "sol2": other, "label": 0} for other in (choice, "barks")]
    asked = "--task=choice", "--data", write_jsonl(tmp_path / "a.jsonl", records)
    _, (overlong, _usual) = predictions(cli, tmp_path, trained(recipe), *asked)
    assert overlong["label"] == 0


def test_masked_loss_is_near_that_of_validation_on_most_of_the_same_text(cli, trained, text, tmp_path):
    (tmp_path / "held.txt").write_text("<|endoftext|>".join(held_out_text(Data((str(text),)))))
    found = cli.json("eval", trained("modern_bert"), "--task=masked", "--data", tmp_path / "held.txt")
    assert found["metrics"]["loss"] == pytest.approx(metrics.read(trained("modern_bert"))[-1]["valid/loss"], abs=0.05)


def test_shots_never_hold_the_example_or_a_copy_of_it(cli, trained, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": animal, "label": sound} for animal, sound in ANIMALS.items()] * 2
    )
    asked = trained("gpt"), "--task=classify", "--data", data, "--shots-from", data, "--template=The {text}"
    _, each = predictions(cli, tmp_path, *asked, "--shots=10")
    for row in each:
        *shots, own = row["input"].split(prompting.BETWEEN_SHOTS)
        assert len(shots) == 10 and not any(shot.startswith(own) for shot in shots)
        assert all(ANIMALS[shot.split()[1]] == shot.split()[2] for shot in shots)
    assert "only 10 other examples" in cli.refusal("eval", *asked, "--shots=11")
    assert "cut the start of 12 of 12" in cli("eval", *asked, "--shots=10").err
    assert cli.json("eval", *asked, "--shots=10")["metrics"]["truncated_prompts"] == 1
    assert cli.json("eval", *asked, "--shots=1")["metrics"]["truncated_prompts"] == 0


@pytest.mark.parametrize(
    ("record", "prompt", "choices"),
    [
        ({"goal": "Q", "sol1": "x", "sol2": "y", "label": 1}, "Question: Q\nAnswer:", [" x", " y"]),
        (
            {"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"},
            "Question: Q\nAnswer:",
            [" x", " y"],
        ),
        (
            {"context": "C", "question": "Q", "answerB": "y", "answerA": "x", "label": 2},
            "C\nQuestion: Q\nAnswer:",
            [" x", " y"],
        ),
        ({"ctx": "He [MASK]", "endings": ["x", "y"], "label": "2"}, "He [MASK]", [" x", " y"]),
        (
            {"premise": "It fell.", "question": "cause", "choice1": "X", "choice2": "Y", "label": 1},
            "It fell because",
            [" x", " y"],
        ),
    ],
)
def test_the_well_known_layouts_need_no_template(tmp_path, record, prompt, choices):
    options = Options("choice", [str(write_jsonl(tmp_path / "a.jsonl", [record]))])
    assert questions.read(options.wanted, options, tokenizers.plain_bytes()).each == [
        questions.Question(prompt, choices, 1)
    ]


def test_options_that_would_be_ignored_are_refused(cli, trained, text):
    for message, arguments in {
        "no use for --shots": ("--task=perplexity", "--shots=2"),
        "would skip text": ("--task=perplexity", "--window=8", "--stride=9"),
        "longer than the model's context": ("--task=perplexity", "--window=999"),
        "use --task perplexity": ("--task=masked",),
        "run finetune --task qa first": ("--task=qa",),
        "the nearest is last-word": ("--task=lastword",),
    }.items():
        assert message in cli.refusal("eval", trained("gpt"), "--data", text, *arguments)


def test_the_harness_gives_the_figures_of_eval(cli, trained, tmp_path, monkeypatch):
    for name, value in {
        "HF_DATASETS_OFFLINE": 1,
        "HF_DATASETS_CACHE": tmp_path,
        "HF_UPDATE_DOWNLOAD_COUNTS": 0,
    }.items():
        monkeypatch.setenv(name, str(value))
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.api.task import ConfigurableTask

    from bertgpt.harness import BertGpt

    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": " ".join(x["text"].split()[: 3 + n % 3])} for n, x in enumerate(labelled(12))]
    )
    task = {"task": "last", "dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}, "test_split": "train"}
    task |= {"doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}", "doc_to_target": "{{' '+text.split(' ')[-1]}}"}
    task |= {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]}
    model = BertGpt(str(trained("gpt")))
    theirs = lm_eval.evaluate(model, {"last": ConfigurableTask(config=task)}, bootstrap_iters=0)["results"]["last"]
    ours = cli.json("eval", trained("gpt"), "--task=last-word", "--data", data)["metrics"]
    assert 0 < ours["accuracy"] < 1
    assert (theirs["acc,none"], theirs["perplexity,none"]) == pytest.approx((ours["accuracy"], ours["perplexity"]))

    def requests(*arguments):
        return [types.SimpleNamespace(args=arguments)]

    assert model.generate_until(requests("The cat", {"until": [" at"], "max_gen_toks": 8})) == [" purrs"]
    assert model.loglikelihood_rolling(requests("The cat")) == [
        pytest.approx(model.model.score("The cat")[0]["log_probability"])
    ]


@pytest.mark.hub
@pytest.mark.real_data
def test_imported_checkpoints_give_the_values_of_transformers(cli, real_data, tmp_path):
    def first(model, task, data, *more):
        return predictions(cli, tmp_path, f"hf:{model}", "--task", task, "--data", real_data / data, *more)

    gpt2, close = "openai-community/gpt2", lambda values: pytest.approx(values, abs=2e-3)
    assert first(gpt2, "perplexity", "wikitext-2-raw/wiki.test.raw", "--max-tokens=1024")[0]["loss"] == close(2.78707)
    each = first(gpt2, "last-word", "lambada/lambada_test.jsonl", "--limit=3")[1]
    assert [row["log_probability"] for row in each] == close([-10.7974, -6.6410, -0.7422])
    assert first(gpt2, "choice", "piqa/valid.jsonl", "--limit=1")[1][0]["log_probabilities"] == close(
        [-110.4755, -117.6701]
    )
    each = first("google-bert/bert-base-uncased", "pairs", "blimp/anaphor_number_agreement.jsonl", "--limit=1")[1]
    assert each[0]["log_probabilities"] == close([-15.9687, -24.2656])
    each = first("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify", "sst2/dev.tsv", "--limit=1")[
        1
    ]
    assert math.log(each[0]["scores"]["NEGATIVE"] / each[0]["scores"]["POSITIVE"]) == close(-4.3610 - 4.7005)
    each = first("distilbert/distilbert-base-cased-distilled-squad", "qa", "xquad/xquad.en.json", "--limit=3")[1]
    assert [row["answer"] for row in each] == ["308", "136", "118"]
    more = "--limit=1", "--template=translate English to German: {text}"
    each = first("google-t5/t5-small", "text2text", "multi30k/test_2016_flickr.en", *more)[1]
    assert each[0]["text"] == "Ein Mann in einem orangen Hut, der auf etwas dreht."
