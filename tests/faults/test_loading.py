"""A model from a stranger is data."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from helpers import flags, snapshot


@pytest.fixture
def planted(cli, trained, tmp_path):
    """A run and its two exports, each with files that would make `ran` if they were run."""

    class Pickled:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folders = [shutil.copytree(trained("gpt"), tmp_path / "run"), tmp_path / "hf", tmp_path / "bertgpt"]
    for folder in folders[1:]:
        cli("export", folders[0], "--out", folder, "--format", folder.name)
    for folder in folders:
        (folder / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
        (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Pickled()))
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["config"]["task"]["name"] = record["recipe"]["values"]["task"]["name"] = f"{tmp_path}/run/own.py:Task"
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    for name in ("config.json", "tokenizer_config.json"):
        code = {"auto_map": {"AutoModel": "own.Model", "AutoTokenizer": "own.Tokenizer"}, "trust_remote_code": True}
        (tmp_path / "hf" / name).write_text(json.dumps(json.loads((tmp_path / "hf" / name).read_text()) | code))
    return folders


@pytest.mark.slow
def test_loading_runs_none_of_its_files_and_writes_only_to_the_cache(planted, tmp_path):
    (tmp_path / "home").mkdir()
    before = snapshot(tmp_path)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "BERTGPT_", "JAX_COMP"))
    }
    program = "import bertgpt, sys; [bertgpt.load(name).score('The cat') for name in sys.argv[1:]]"
    places = dict.fromkeys(("HOME", "TMPDIR"), str(tmp_path / "home"))
    subprocess.run([sys.executable, "-c", program, *planted], cwd=tmp_path, env=environment | places, check=True)
    cache = tmp_path / "home/.cache/bertgpt"
    assert {path: seen for path, seen in snapshot(tmp_path).items() if cache not in path.parents} == before
    assert cache.exists() and not (tmp_path / "ran").exists()


def test_no_command_runs_a_task_that_came_inside_a_run(cli, planted, text, tmp_path):
    run = planted[0]
    cli("info", run)
    cli("report", run)
    cli("export", run, "--out", tmp_path / "again")
    assert "never run" in cli.refusal("info", "--config", run)
    assert "never run" in cli.refusal("train", *flags("gpt", text), "--workdir", run)
    assert not (tmp_path / "ran").exists()
