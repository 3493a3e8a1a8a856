"""Models with a user's layer in storage: stored code is never run, and the file that is run has the stored hash."""

import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from helpers import flags, labelled, losses, write_jsonl

import bertgpt
from bertgpt.cli import main
from bertgpt.utils import usercode

LAYER = """
import flax.linen as nn
import gains

open("was_run", "w").close()


class Scaled(nn.Module):
    rank: int = 4

    @nn.compact
    def __call__(self, x, context):
        up = self.param("up", nn.initializers.normal(0.1), (2, x.shape[-1], self.rank))
        return gains.GAIN * nn.Dense(x.shape[-1])(x @ up[0] * (x @ up[1]))
"""


def write_layer(folder, gain=2):
    folder.mkdir(exist_ok=True)
    (folder / "gains.py").write_text(f"GAIN = {gain}\n")
    (folder / "layer.py").write_text(LAYER)


def train_flags(text, folder):
    layer = {"model__mlp__name": f"{folder}/layer.py:Scaled", "model__mlp__rank": 6, "model__mlp__layers": "0,1"}
    return flags("modern_gpt", text, model__decoder_layers=2, steps=6, **layer)


@pytest.fixture(scope="module")
def original(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    write_layer(folder / "mine")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["train", *train_flags(text, "mine"), "--workdir=run"]) == 0
    (folder / "was_run").unlink()
    return folder


@pytest.fixture(autouse=True)
def moved(original, tmp_path, monkeypatch):
    """The run and the user's files, in another place than they were made in."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "moved"))


@pytest.mark.parametrize(
    "command",
    [
        "score run The",
        "info run",
        "export run --out=out",
        "info --config=run",
        "finetune run --task=causal --train=builtin --workdir=new",
    ],
)
def test_a_stored_name_is_never_run(cli, command):
    record = json.loads(Path("run/run.json").read_text())
    for section in (record["arch"], record["config"]["model"]):
        section["mlp"]["name"] = f"{Path.cwd()}/mine/layer.py:Scaled"
    Path("run/run.json").write_text(json.dumps(record))
    assert "pass --code layer.py" in cli.refusal(*command.split())
    assert not Path("was_run").exists()


def test_the_hash_covers_imports_and_the_copies_have_it(cli):
    expected = cli.json("score", "run", "The cat", "--code=mine/layer.py")
    write_layer(Path("mine"), gain=30)
    assert "or a module that it imports, has changed" in cli.refusal("score", "run", "The cat", "--code=mine/layer.py")
    assert cli.json("score", "run", "The cat", "--code=run/code/layer.py") == expected

    cli("export", "run", "--out=out", "--format=bertgpt", "--code=run/code/layer.py")
    assert "pass --code layer.py" in cli.refusal("score", "out", "The cat")
    assert cli.json("score", "out", "The cat", "--code=out/code/layer.py") == expected
    assert "model.mlp.name=" in cli.refusal("export", "run", "--out=hf", "--code=run/code/layer.py")


@pytest.mark.slow
def test_a_resume_needs_the_same_code_or_leave_to_change_it(cli, text):
    command = ["train", *train_flags(text, "mine"), "--workdir=run"]
    unbroken = losses("run")
    shutil.rmtree("run/checkpoints/6")
    cli(*command)
    assert losses("run") == unbroken

    shutil.rmtree("run/checkpoints/6")
    write_layer(Path("mine"), gain=30)
    assert "pass --allow-code-change" in cli.refusal(*command)
    cli(*command, "--allow-code-change")
    assert losses("run")[-1] != unbroken[-1]
    assert Path("run/code/from-step-5/gains.py").read_text() == "GAIN = 30\n"
    cli("score", "run", "The", "--code=mine/layer.py")
    assert "has changed" in cli.refusal("score", "run@5", "The", "--code=mine/layer.py")
    cli("score", "run@5", "The", "--code=run/code/layer.py")


def test_a_branch_cannot_change_the_code(cli, text):
    write_layer(Path("mine"), gain=30)
    command = "train", *train_flags(text, "mine"), "--config.branch=run@5", "--code=run/code/layer.py", "--workdir=new"
    assert "a branch cannot change the code of model.mlp" in cli.refusal(*command)


def test_the_module_that_runs_is_the_one_that_was_hashed(monkeypatch):
    write_layer(Path("edited"), gain=30)
    monkeypatch.syspath_prepend("edited")
    monkeypatch.setitem(sys.modules, "gains", types.SimpleNamespace(GAIN=40))  # As if imported before an edit.
    assert usercode.find("run/code/layer.py:gains").GAIN == 2
    assert not Path("run/code/__pycache__").exists()


@pytest.mark.slow
def test_lora_adapts_every_matrix_of_the_layer_and_the_new_run_has_its_code(cli):
    data = write_jsonl(Path("a.jsonl"), ({"text": x["text"], "label": x["animal"]} for x in labelled(40)))
    options = {"lora": 2, "code": "mine/layer.py", "overrides": {"steps": 4, "batch_size": 8, "precision": "float32"}}
    bertgpt.finetune("run", "classify", data, "tuned", **options)
    shutil.rmtree("mine")
    before, after = (bertgpt.load(run, code="tuned/code/layer.py") for run in ("run", "tuned"))
    old, new = (model.params["decoder"]["layers"]["block_1_of_2"]["mlp"] for model in (before, after))
    assert new["up"].shape == (1, 2, 32, 6) and np.any(old["up"] != new["up"])
    assert np.any(old["Dense_0"]["kernel"] != new["Dense_0"]["kernel"])
    assert np.all(old["Dense_0"]["bias"] == new["Dense_0"]["bias"])
    assert after.predict("The cat")[0]["label"]
    assert bertgpt.finetune("run", "classify", data, "tuned", **options | {"code": "run/code/layer.py"})["step"]


def test_a_launch_ships_the_layer_with_its_imports(cli):
    cloud = "--on=v5e-8 --zone=us-east5-a --project=p-1 --workdir=gs://bucket/a --dry-run --no-plan".split()
    keys = [f"--config.model.mlp.name={Path.cwd()}/mine/layer.py:Scaled", "--config.log.to=wandb"]
    files = cli.json("launch", "--config=modern_gpt", *keys, *cloud)["files"]
    assert {"work/mine/layer.py", "work/mine/gains.py"} <= files.keys() and "wandb" in files["requirements.txt"]
    assert "--config.model.mlp.name=mine/layer.py:Scaled" in json.loads(files["job.json"])["arguments"]


@pytest.mark.parametrize(
    "place, name",
    [
        (lambda record: record, "routing"),
        (lambda record: record["arch"], "experts"),
        (lambda record: record["arch"]["mlp"], "depth"),
        (lambda record: record["framing"], "tools"),
        (lambda record: record["generation"], "min_p"),
        (lambda record: record["config"]["adapter"], "dora"),
    ],
)
def test_a_stored_field_that_is_not_known_is_refused_by_name(cli, place, name):
    record = json.loads(Path("run/run.json").read_text())
    place(record)[name] = 3
    Path("run/run.json").write_text(json.dumps(record))
    assert f"{name}, which this bertgpt does not know" in cli.refusal("score", "run", "The", "--code=mine/layer.py")


def test_a_stored_key_that_is_not_known_stops_a_resume(cli, text):
    record = json.loads(Path("run/run.json").read_text())
    record["config"]["optim"]["nesterov"] = True
    Path("run/run.json").write_text(json.dumps(record))
    assert "optim.nesterov" in cli.refusal("train", *train_flags(text, "mine"), "--workdir=run")
