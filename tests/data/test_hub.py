import dataclasses
import gzip
import json
import shutil

import helpers
import hub_server
import huggingface_hub
import pytest
from hub_server import card, parquet

import bertgpt
from bertgpt.checkpoints import runs
from bertgpt.cloud import pins
from bertgpt.data import corpus, shards, writing
from bertgpt.data import hub as hub_data
from bertgpt.data.sources import Source
from bertgpt.utils.errors import Failed, UserError
from bertgpt.utils.hub import MODEL_PINS, Revision, split_revision

STORIES = helpers.stories(400)


def web(stories=STORIES):
    """Laid out as FineWeb is: a default config of everything, and a sample."""
    files = {"README.md": card(default={"train": "data/*/*"}, sample={"train": "sample/*", "test": "test/*"})}
    for number in range(8):
        rows = [{"url": "x", "text": text} for text in stories[50 * number :][:50]]
        files[f"data/crawl-{number // 4}/{number:03}.parquet"] = parquet(rows)
    return files | {"sample/0.parquet": parquet([{"text": "few"}]), "test/0.parquet": parquet([{"text": "held"}])}


def read(name, **options):
    return list(Source(name, **options).documents())


@pytest.fixture
def prepare(cli, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PART_BYTES", 1)
    monkeypatch.setattr(shards, "SHARD_CHARACTERS", 5000)
    tokenizer.save(tmp_path / "tokenizer")

    def run(source, out, *flags):
        cli("prepare", source, "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / out, *flags)
        return corpus.Corpus(tmp_path / out).manifest

    return run


def test_a_name_chooses_config_split_and_revision(hub):
    first = hub.push("lab/web", web())
    hub.push("lab/web", web() | {"sample/0.parquet": parquet([{"text": "newer"}])})
    assert read("hf:lab/web") == read("hf:lab/web:train") == STORIES
    assert read("hf:lab/web:sample") == ["newer"]
    assert read(f"hf:lab/web:sample@{first}") == ["few"]
    assert read("hf:lab/web:sample:test@main") == ["held"]


@pytest.mark.parametrize("quota", helpers.sample(range(38), 0, 1, 9))
def test_a_rate_limit_at_any_request_is_waited_out(hub, quota):
    hub.push("lab/web", web())
    hub.quota = quota
    assert read("hf:lab/web") == STORIES and hub.waits


def test_a_set_with_no_card_is_split_by_its_files_names(hub):
    files = {f"{split}.jsonl.gz": gzip.compress(json.dumps({"text": split}).encode()) for split in ("train", "dev")}
    hub.push("lab/plain", files)
    hub.push("lab/tabs", {"train.tsv": b"id\ttext\n0\ta, b\n"})
    assert read("hf:lab/tabs") == ["a, b"]
    assert read("hf:lab/plain") == ["train"] and read("hf:lab/plain:validation") == ["dev"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf:web", "not of the form hf:OWNER/NAME"),
        ("hf:lab/absent", "check the name"),
        ("hf:lab/web@v9", "Revision Not Found"),
        ("hf:lab/web:smaple", "no split 'smaple'.*configs default, sample"),
        ("hf:lab/web:smaple:train", "no config 'smaple'"),
        ("hf:lab/web:train[:1%]", "cannot be sliced"),
        ("hf:lab/two", "name one of its configs: a, b"),
        ("hf:lab/script", "script, which is never run"),
        ("hf:lab/nested", "card sets field='data'"),
        ("hf:lab/bars", "card sets sep="),
        ("hf:lab/tokens", "hf download"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(hub, name, cause):
    row = b'{"text": "a"}'
    hub.push("lab/web", web())
    hub.push(
        "lab/two", {"README.md": card(a={"train": "a.jsonl"}, b={"train": "b.jsonl"}), "a.jsonl": row, "b.jsonl": row}
    )
    hub.push("lab/script", {"script.py": b"raise SystemExit", "train.jsonl": row})
    nested = b"---\nconfigs:\n- config_name: default\n  data_files: a.json\n  field: data\n---\n"
    hub.push("lab/nested", {"README.md": nested, "a.json": row})
    bars = b"---\nconfigs:\n- config_name: default\n  data_files: a.csv\n  sep: '|'\n---\n"
    hub.push("lab/bars", {"README.md": bars, "a.csv": b"id|text\n0|a, b\n"})
    hub.push("lab/tokens", {"train.bin": b"\1\0"})
    with pytest.raises(UserError, match=cause) as error:
        read(name)
    assert str(error.value).startswith(name) and "\n" not in str(error.value)


def test_a_gated_set_needs_a_token_here_and_on_a_launch(hub, monkeypatch, tmp_path):
    commit = hub.push("lab/web", web())
    hub.gated.add("lab/web")
    with pytest.raises(UserError, match=r"hf:lab/web.*gated.*hf auth login"):
        read("hf:lab/web:sample")
    with pytest.raises(UserError, match="--secret HF_TOKEN="):
        pins.hub_commits([], tmp_path, has_token=False, data_sets=["hf:lab/web:sample"])

    monkeypatch.setenv("HF_TOKEN", hub_server.TOKEN)
    (variable,) = pins.hub_commits([], tmp_path, has_token=True, data_sets=["hf:lab/web:sample"]).items()
    hub.push("lab/web", web() | {"sample/0.parquet": parquet([{"text": "newer"}])})
    hub_server.forget()
    monkeypatch.setenv(*variable)
    assert read("hf:lab/web:sample") == ["few"] and hub_data.commit("hf:lab/web:sample") == commit


def test_all_the_names_of_a_set_share_its_pin(hub, monkeypatch, tmp_path):
    commit = hub.push("lab/web", web())
    pins.hub_commits([], tmp_path, has_token=False, data_sets=["hf:lab/web:sample"])
    newer_commit = hub.push("lab/web", web(STORIES[::-1]))
    hub_server.forget()
    later_names = "hf:lab/web", "hf:lab/web:sample:test", "hf:lab/web:train@main"
    (variable,) = pins.hub_commits([], tmp_path, has_token=False, data_sets=later_names).items()
    monkeypatch.setenv(*variable)
    assert {hub_data.commit(name) for name in later_names} == {commit}
    assert hub_data.commit(f"hf:lab/web@{newer_commit}") == newer_commit


def test_a_model_and_a_set_of_one_name_are_pinned_apart(hub, monkeypatch, tmp_path):
    commit = hub.push("lab/web", web())
    monkeypatch.setattr(pins.hub_models, "look_up", lambda name: Revision("a" * 40, needs_token=False))
    for variable in pins.hub_commits(["hf:lab/web"], tmp_path, has_token=False, data_sets=["hf:lab/web"]).items():
        monkeypatch.setenv(*variable)
    hub.push("lab/web", web(STORIES[::-1]))
    hub_server.forget()
    assert hub_data.commit("hf:lab/web") == commit
    assert split_revision("hf:lab/web", MODEL_PINS) == ("lab/web", "a" * 40)


def test_a_limit_on_tokens_is_exact_and_downloads_only_the_files_before_it(hub, prepare, tmp_path):
    hub.push("lab/web", web())
    limited = prepare("hf:lab/web", "limited", "--max-tokens=6e3", "--held-out=0")
    assert limited["tokens"] == 6000 and 1 < len(hub.downloads) < 4

    prepare("hf:lab/web", "whole", "--held-out=0")
    assert len(hub.downloads) == len(set(hub.downloads)) == 8
    (start,), (whole,) = (corpus.Corpus(tmp_path / out).stream("train").read([0], 5999) for out in ("limited", "whole"))
    assert start.tolist() == whole.tolist()


def test_a_broken_download_resumes_at_its_commit_and_leaves_one_file(hub, prepare, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(hub_data, "KEPT_BYTES", 0)
    commit = hub.push("lab/web", web())
    hub.broken.add("data/crawl-1/005.parquet")
    flags = "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "resumed"
    assert "005.parquet: cannot download it just now" in cli("prepare", "hf:lab/web", *flags, status=1).err

    hub.broken.clear()
    hub.downloads.clear()
    hub.push("lab/web", web(STORIES[::-1]))
    hub_server.forget()
    resumed = prepare("hf:lab/web", "resumed")
    assert hub.downloads == [f"data/crawl-1/00{number}.parquet" for number in (5, 6, 7)]
    assert [path.name for path in tmp_path.rglob("*.parquet")] == ["000.parquet"]
    assert resumed == prepare(f"hf:lab/web@{commit}", "unbroken") != prepare("hf:lab/web", "newer")


def test_a_commit_that_was_read_before_needs_no_network(hub):
    commit = hub.push("lab/web", web())
    read("hf:lab/web")
    hub_server.forget()
    hub.requests = 0
    assert read(f"hf:lab/web@{commit}") == STORIES and hub.requests == 0


def test_an_outage_is_a_failure_and_not_the_users_error(hub):
    hub.push("lab/web", web())
    hub.broken.add("sample/0.parquet")
    with pytest.raises(Failed, match="try again"):
        read("hf:lab/web:sample")


@pytest.mark.slow
def test_apache_beam_stops_at_the_same_token(hub, prepare, tmp_path):
    pytest.importorskip("apache_beam")
    hub.push("lab/web", web())
    on_beam = prepare("hf:lab/web", "beam", "--max-tokens=9000", "--apache-beam=--runner=FnApiRunner")
    assert len(hub.downloads) < 6
    assert on_beam == prepare("hf:lab/web", "here", "--max-tokens=9000")
    assert {path.name for path in (tmp_path / "beam").iterdir()} == {
        path.name for path in (tmp_path / "here").iterdir()
    }


def test_a_run_resumes_at_its_commit_on_a_new_machine(hub, cli, tmp_path):
    commit = hub.push("lab/web", web())
    options = {"data__max_tokens": 15_000, "data__held_out": 0.1, "data__cache": tmp_path / "cache"}
    flags = helpers.flags("gpt", "hf:lab/web", optim__schedule="constant", **options)
    cli("train", *flags, "--workdir", tmp_path / "run")
    record = runs.Run(tmp_path / "run").record()
    assert record["hub_commits"] == {"hf:lab/web": commit}
    assert record["data"]["train"][0]["tokens"] + record["data"]["valid"][0]["tokens"] == 15_000

    hub.push("lab/web", web(STORIES[::-1]))
    hub_server.forget()
    shutil.rmtree(tmp_path / "cache")
    cli("train", *flags, "--config.steps=14", "--workdir", tmp_path / "run")
    assert "valid/loss/web" in helpers.results(tmp_path / "run")[-1]
    assert runs.Run(tmp_path / "run").record()["steps"] == 14


@pytest.mark.slow
def test_an_evaluation_during_training_keeps_its_commit_and_is_not_ranked_against_another(hub, cli, text, tmp_path):
    def push(stories):
        hub_server.forget()
        return hub.push("lab/exam", {"test.parquet": parquet({"text": story} for story in stories)})

    def train(name, steps):
        flags = helpers.flags(
            "gpt", text, steps=steps, optim__schedule="constant", eval__tasks="perplexity:hf:lab/exam"
        )
        cli("train", *flags, "--workdir", tmp_path / name)
        return helpers.results(tmp_path / name)[-1]["eval/perplexity/loss"]

    commit = push(STORIES[:5])
    unbroken = train("unbroken", 12)
    train("resumed", 6)
    push(["Quite other words."])
    assert train("resumed", 12) == unbroken != train("later", 12)
    assert runs.Run(tmp_path / "resumed").record()["hub_commits"] == {"hf:lab/exam": commit}

    def report(other):
        return cli("report", tmp_path / "unbroken", tmp_path / other, "--y=eval/perplexity/loss").out

    assert "Ranked by" in report("resumed") and "differ in the data scored" in report("later")


@pytest.mark.slow
def test_a_sweep_that_is_started_again_keeps_its_commits(hub, tmp_path):
    sources = {"first": "hf:lab/web", "twin": "hf:lab/web:train"}

    def push(stories):
        hub_server.forget()
        exam = {"test.parquet": parquet({"text": story} for story in stories[:5])}
        return {name: hub.push(name, files) for name, files in {"lab/web": web(stories), "lab/exam": exam}.items()}

    def sweep(*variants):
        experiment = bertgpt.Experiment(
            base="gpt",
            config=helpers.settings("hf:lab/web", steps=4),
            variants={name: {"data.train": sources[name]} for name in variants},
            then=bertgpt.Evaluate("perplexity", "hf:lab/exam"),
            seeds=1,
        )
        bertgpt.sweep(experiment, tmp_path / "sweep")
        measured = json.loads((tmp_path / "sweep" / variants[-1] / "seed-0/result.json").read_text())["metrics"]
        return measured["valid/loss"], measured["perplexity/loss"]

    commits = push(STORIES)
    before = sweep("first")
    newer_commits = push(STORIES[::-1])
    assert sweep("first", "twin") == before
    recorded = json.loads((tmp_path / "sweep/sweep.json").read_text())["hub_commits"]
    assert recorded == {f"hf:{name}": commit for name, commit in commits.items()}
    assert hub_data.commit("hf:lab/web") == newer_commits["lab/web"]  # The pins end with the sweep.


@pytest.mark.slow
def test_a_sweep_keeps_its_hub_model_though_the_hub_changes_between_trials(trained, text, tmp_path, monkeypatch):
    first_commit = "a" * 40
    newer_commit = "b" * 40
    bertgpt.export(trained("gpt"), tmp_path / first_commit)
    untrained = bertgpt.train("gpt", tmp_path / "untrained", overrides=helpers.settings(text, steps=4))
    untrained.save(tmp_path / newer_commit, "hf")

    def snapshot_download(repository, revision, **_):
        assert repository == "lab/model"
        has_scored = (tmp_path / "sweep/only/seed-0/result.json").exists()
        return tmp_path / (revision or (newer_commit if has_scored else first_commit))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    scored = bertgpt.Evaluate("perplexity", str(text), {"max_tokens": 500})
    experiment = bertgpt.Experiment(model="hf:lab/model", variants={"only": {}}, then=scored, metric="loss")
    bertgpt.sweep(experiment, tmp_path / "sweep", seeds=2)
    (row,) = bertgpt.sweep(experiment, tmp_path / "sweep", seeds=3)["results"]

    def loss_of(model):
        return bertgpt.evaluate_model(model, "perplexity", text, max_tokens=500)["metrics"]["loss"]

    assert row["mean"] == pytest.approx(loss_of(tmp_path / first_commit))
    assert row["mean"] < loss_of("hf:lab/model") - 1  # The pin ends with the sweep.


def test_a_labelled_set_gives_the_scores_of_its_file(hub, cli, trained, tmp_path):
    rows = [{"text": row["text"], "label": row["animal"]} for row in helpers.labelled(12)]
    names = sorted({row["label"] for row in rows})
    numbered = [row | {"label": names.index(row["label"])} for row in rows]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    files = {f"data/test-0000{part}-of-00002.parquet": parquet(numbered[6 * part :][:6], metadata) for part in (0, 1)}
    hub.push("lab/pets", files)

    def scores(data):
        return cli.json("eval", trained("gpt"), "--task=classify", "--data", data)["metrics"]

    assert scores("hf:lab/pets:test") == scores(helpers.write_jsonl(tmp_path / "pets.jsonl", rows))


@pytest.mark.slow
def test_every_command_and_step_that_takes_a_file_takes_a_set(hub, cli, trained, tmp_path):
    hub.push("lab/web", web())
    rows = [{"text": row["text"], "label": row["animal"]} for row in helpers.labelled(40)]
    hub.push("lab/pets", {"train.parquet": parquet(rows[:30]), "test.parquet": parquet(rows[30:])})
    train, test = "hf:lab/pets:train", "hf:lab/pets:test"
    during_training = [{"task": "perplexity", "data": test}]
    experiment = bertgpt.Experiment(
        base="gpt",
        config=helpers.settings("hf:lab/web", steps=4, eval__tasks=during_training),
        variants={"only": {}},
        then=[
            bertgpt.Finetune("classify", train, valid=test, config={"steps": 2}),
            bertgpt.Evaluate("perplexity", test),
            bertgpt.Evaluate("classify", test, {"shots": 1, "shots_from": train}, name="prompted"),
        ],
        seeds=1,
    )
    bertgpt.sweep(experiment, tmp_path / "sweep")
    trial = tmp_path / "sweep/only/seed-0"
    measured = json.loads((trial / "result.json").read_text())["metrics"]
    assert measured["perplexity/perplexity"] == pytest.approx(measured["eval/perplexity/perplexity"], rel=1e-3)
    assert {"classify/accuracy", "prompted/accuracy"} < measured.keys()

    file = helpers.write_jsonl(tmp_path / "test.jsonl", rows[30:])
    for command in (("predict", trial / "then/classify"), ("embed", trained("gpt"))):
        assert cli(*command, "--input", test, "--json").out == cli(*command, "--input", file, "--json").out
    assert "bytes" in cli("tokenizer", "compare", trained("gpt"), "--data", test).out

    mistyped = dataclasses.replace(experiment, then=bertgpt.Evaluate("perplexity", "hf:lab/pets:tset"))
    with pytest.raises(UserError, match="there is no split 'tset'"):
        bertgpt.sweep(mistyped, tmp_path / "mistyped")
    assert not (tmp_path / "mistyped").exists()


def test_a_launch_says_how_to_prepare_a_set(cli):
    flags = "--config=gpt", "--config.data.train=hf:lab/web", "--config.data.max_tokens=1e9"
    said = cli.refusal(
        "launch", *flags, "--on=v5e-8", "--zone=us-west4-a", "--project=p-1", "--workdir=gs://bucket/run", "--dry-run"
    )
    assert "bertgpt prepare hf:lab/web" in said and "--max-tokens=1000000000" in said
