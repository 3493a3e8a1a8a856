"""What the hosts will download is fixed before anything is created."""

import json
import sys
import types
import zipfile

import huggingface_hub
import pytest

from bertgpt import UserError
from bertgpt.checkpoints.hf import files
from bertgpt.cloud import pins

DRY_RUN = "--on=v5e-8 --zone=us-east5-a --project=p-1 --workdir=gs://bucket/a --dry-run --no-plan".split()


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Adds wheels to the only place where uv looks."""
    (tmp_path / "wheels").mkdir()
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{tmp_path}/wheels']")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))

    def add(name, version, *requires, platform="any"):
        with zipfile.ZipFile(tmp_path / f"wheels/{name}-{version}-py3-none-{platform}.whl", "w") as wheel:
            lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            lines += [f"Requires-Dist: {requirement}" for requirement in requires]
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
            wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")

    return add


def install(folder, name, version, **extra_files):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}")
    (info / "top_level.txt").write_text(name)
    for file, text in extra_files.items():
        (info / f"{file}.json").write_text(json.dumps(text))


def test_the_hosts_get_this_machines_versions_wherever_they_can(index, capsys):
    index("trainer", "1.0", "arrays", "chips; sys_platform == 'linux'", "windows; sys_platform == 'darwin'")
    index("trainer", "2.0")
    index("arrays", "1.5", platform="macosx_11_0_arm64")
    index("arrays", "1.4", platform="manylinux_2_28_x86_64")
    index("chips", "3.0")
    laptop = b"trainer==1.0\narrays==1.5\nwindows==1.0\nunrelated==9\n"
    assert pins.resolve(b"trainer", laptop).split() == [b"arrays==1.4", b"chips==3.0", b"trainer==1.0"]
    assert "and get arrays 1.4\n" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"could not install their packages.*missing"):
        pins.resolve(b"trainer\nmissing", laptop)


def test_odd_installations_give_valid_pins(tmp_path, monkeypatch):
    install(tmp_path / "first", "Twice_Over", "2.0+cpu")
    install(tmp_path / "second", "twice_over", "1.0")
    install(tmp_path / "second", "distro_info", "0.23ubuntu1")
    (tmp_path / "second/broken-1.0.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "first"), str(tmp_path / "second")])
    assert pins.installed_versions() == {"twice-over": "2.0"}


def test_a_package_from_no_index_is_not_taken_for_an_indexs(tmp_path, monkeypatch):
    git = {"url": "https://example.org/a.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    install(tmp_path, "from_git", "1.0", direct_url=git)
    install(tmp_path, "editable", "1.0", direct_url={"url": "file:///home/me/editable", "dir_info": {}})
    monkeypatch.syspath_prepend(tmp_path)
    assert pins.requirements(["from_git"], [])[-1] == "from_git @ git+https://example.org/a.git@abc"
    with pytest.raises(UserError, match="editable is only on this machine"):
        pins.resolve(pins.requirements(["editable"], [])[-1].encode(), b"")


def test_requirements_follow_markers_and_the_config_file(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import bertgpt\ndef get_config():\n    c = bertgpt.get_config('gpt')\n"
        "    c.eval.tasks = ['perplexity:tfds:lm1b:test']\n    c.data.tfds_dir = 'gs://bucket/tfds'\n    return c"
    )
    required = cli.json("launch", "--config", tmp_path / "mine.py", *DRY_RUN)["files"]["requirements.txt"]
    assert "tensorflow-datasets" in required and "torch" not in required and "\nuv" not in required
    assert ("zstd" in required) == (sys.version_info < (3, 14))
    assert "tensorflow" not in cli.json("launch", "--config=gpt", *DRY_RUN)["files"]["requirements.txt"]


def test_a_hub_model_keeps_its_commit_and_a_gated_one_needs_a_token(tmp_path, monkeypatch):
    model = types.SimpleNamespace(sha="first", gated=False, private=False)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: model)
    variables = pins.hub_commits({"hf:a/b@main"}, tmp_path, has_token=False)
    model.sha = "second"
    assert pins.hub_commits({"hf:a/b@main"}, tmp_path, has_token=False) == variables
    model.gated = "auto"
    with pytest.raises(UserError, match="--secret HF_TOKEN="):
        pins.hub_commits({"hf:a/b@main"}, tmp_path, has_token=False)
    assert pins.hub_commits({"hf:a/b@main"}, tmp_path, has_token=True) == variables

    asked = []
    monkeypatch.setenv(*next(iter(variables.items())))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: asked.append(revision))
    files.Files("hf:a/b@main")
    files.Files("hf:a/c")
    assert asked == ["first", None]
