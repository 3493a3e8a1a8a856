"""Runs the manual's `bertgpt` commands and Python files as they are written, on small data and shrunken models."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import hub_server
import pytest
import zstandard
from helpers import exhaustive, labelled, stories, write_jsonl

from bertgpt import config
from bertgpt.data import builtin

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a cloud, an accelerator or large data.
ELSEWHERE = re.compile(r"gs://|\$BUCKET|fineweb|^bertgpt (check|launch|benchmark)")
# The commands of these pages run many sweeps, or download large checkpoints.
HEAVY = ("experiments", "findings", "huggingface", "tokenizers")
SMALL = {"model.width": 16, "seq_len": 16, "batch_size": 8, "eval.tokens": 64, "precision": "float32", "log.every": 500}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, program="bertgpt", elsewhere=False):
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    ours = (line for line in lines if line.startswith(f"{program} ") and bool(ELSEWHERE.search(line)) == elsewhere)
    return [shlex.split(line.partition(" | ")[0], comments=True)[1:] for line in ours]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Those that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    prose = "\n<|endoftext|>\n".join(list(builtin.documents())[:2000])
    for name in (
        "corpus/a.txt",
        "other/a.txt",
        "books/a.txt",
        "wikipedia/a.txt",
        "eng.txt",
        "deu.txt",
        "spa.txt",
        "notes.txt",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(prose if "/" in name else "\n".join(stories(5)))
    Path("web").mkdir()
    Path("web/a.jsonl.zst").write_bytes(zstandard.compress(write_jsonl(Path("a.jsonl"), labelled(9)).read_bytes()))
    for name in ("reviews.csv", "train.csv", "dev.csv", "test.csv", "train.tsv", "dev.tsv"):
        rows = [("sentence", "label"), *((f"The {x['name']}", str(n % 2)) for n, x in enumerate(labelled(24)))]
        Path(name).write_text("".join((",", "\t")[name.endswith("tsv")].join(row) + "\n" for row in rows))
    for name in ("en_ewt-ud-dev.iob2", "en_ewt-ud-test.iob2"):
        Path(name).write_text("".join(f"The\tO\n{x['name']}\tB-PER\n\n" for x in labelled(24)))
    grid = [(name, n, d) for name in ("adamw", "muon") for n in (1e6, 4e6) for d in (1e7, 1e8, 1e9, 1e10)]
    points = (f"{name},{n},{n},{d},{2 + 400 / n**0.3 + 200 * len(name) / d**0.3}\n" for name, n, d in grid)
    Path("runs.csv").write_text("optimizer,size,parameters,tokens,loss\n" + "".join(points))


@pytest.fixture
def shrunken(trained, monkeypatch):
    """Every run keeps its keys and, where a stage or a later command names one of its steps, its length."""
    trained("gpt")  # As the other tests expect it.
    resolve = config.resolve

    def small(flat):
        if flat.get("branch"):
            return resolve(flat)
        names_steps = flat.get("data.stages") or (flat["task.name"] == "masked" and not flat["init"])
        length = {} if names_steps else {"steps": 2, "optim.warmup": 1}
        depth = {key: 1 for key in ("model.encoder_layers", "model.decoder_layers") if flat[key]}
        sizes = {"model.context": None, "model.heads": 2, "model.head_size": None, "tokenizer.vocab_size": 600}
        return resolve(flat | SMALL | length | depth | sizes)

    monkeypatch.setattr(config, "resolve", small)
    monkeypatch.setattr("bertgpt.training.loop.resolve", small)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [exhaustive(page) if page.stem in HEAVY else page for page in PAGES if commands(page) or blocks(page, "python")],
    ids=lambda page: page.stem,
)
def test_the_commands_run(cli, files, shrunken, trained, page):
    Path("runs").mkdir()
    if page.stem == "adapting":  # It goes on from the README.
        Path("runs/gpt").symlink_to(trained("gpt"))
    if page.stem == "corpora":
        Path("tokenizers").mkdir(), Path("tokenizers/mine").symlink_to(trained("gpt") / "tokenizer")
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
        else:
            exec(block, {})
    for command in commands(page):
        command = [
            "600" if word in ("32768", "50257") else word for word in command
        ]  # As many pieces as this text can fill.
        if {"idea.py", "runs/idea", "runs/paper"} & set(command):
            continue  # A ladder needs real sizes and lengths. test_ladders.py runs such commands.
        if command[0] == "sweep":
            command += ["--seeds=2", "--max-seeds=2"] if "--until" in command else ["--seeds=1"]
        assert cli(*command).out, command


def test_the_gpt2_page_has_plans_cost(cli):
    page = ROOT / "docs/gpt2.md"
    (plan,) = commands(page)
    printed = cli(*plan).out.splitlines()
    shown = re.search(r"^Fits on .*?(?=^```)", page.read_text(), re.DOTALL | re.MULTILINE)[0]
    assert [line for line in shown.splitlines() if line not in printed] == ["  ..."]


@pytest.mark.slow
def test_the_gpt2_page_leads_from_the_hub_to_a_model(cli, hub, shrunken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": text} for text in list(builtin.documents())[:2000]]
    card = hub_server.card(default={"train": "data/*"}, **{"sample-10BT": {"train": "sample/10BT/*"}})
    files = {"README.md": card, "data/0.parquet": hub_server.parquet(rows[:1])}
    hub.push("HuggingFaceFW/fineweb-edu", files | {"sample/10BT/0.parquet": hub_server.parquet(rows)})

    for command in commands(ROOT / "docs/gpt2.md", elsewhere=True):
        command = [word.replace("$BUCKET", "bucket").replace("32768", "600") for word in command]
        if command[0] == "launch" and "--on" in command:
            command = ["train", *command[1 : command.index("--on")]]
        if command[0] not in ("launch", "benchmark"):
            printed = cli(*command).out
    assert command[:2] == ["launch", "list"] and printed.startswith("Photosynthesis is")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_harness_command_runs(trained, tmp_path):
    pytest.importorskip("lm_eval")
    (tmp_path / "runs").mkdir(), (tmp_path / "runs/gpt").symlink_to(trained("gpt"))
    local = tmp_path / "EleutherAI/lambada_openai"  # `datasets` takes a folder of that name before the hub's set.
    local.mkdir(parents=True), write_jsonl(local / "test.jsonl", labelled(4))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf"), "DISABLE_MULTIPROC": "1"}
    (command,) = commands(ROOT / "docs/adapting.md", "python")
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, env=os.environ | offline, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert re.search(rb"\|perplexity *\|[^|]*\| *\d+\.\d+", done.stdout)


def test_the_commands_that_are_not_run_have_real_flags_and_keys(cli, monkeypatch):
    given = [command for page in PAGES for command in commands(page, elsewhere=True)]
    given += [command for page in PAGES if page.stem in (*HEAVY, "scaling") for command in commands(page)]
    asked = []
    for name in {".".join(command[:2]) if command[0] == "tokenizer" else command[0] for command in given}:
        monkeypatch.setattr(f"bertgpt.cli.{name}.run", asked.append)
    for command in given:
        cli(*command)
        if recipe := getattr(asked[-1], "config", None):
            config.resolve(config.override(config.to_flat(config.get_config(recipe)), asked[-1].overrides))
    assert len(asked) == len(given) > 0


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if heading else []
            assert not heading or heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                heading
            )
