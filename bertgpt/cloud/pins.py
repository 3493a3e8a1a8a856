"""Fixes what the hosts will download, before anything is created: the versions of packages and hub files."""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from bertgpt.checkpoints.hf import files as hub_models
from bertgpt.data import hub as hub_data
from bertgpt.utils import console, hub, records, storage
from bertgpt.utils.errors import UserError, naming, one_line, require

_FORMAT = 1
_HOST_PLATFORM = "x86_64-manylinux_2_35"  # Ubuntu 22.04, the oldest of the TPUs' images.
_LAPTOP_ONLY = ("uv",)


def installed_versions() -> dict[str, str]:
    """Each installed package's version, without a local suffix such as `+cpu`, which no index has."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        try:
            version = Version(distribution.version or "").public
        except InvalidVersion:  # As some of a Linux distribution's own packages have.
            continue
        name = canonicalize_name(distribution.name or "")
        versions.setdefault(name, version)  # Of two copies, the first is the one that is imported.
    return {name: version for name, version in sorted(versions.items()) if name not in ("", "bertgpt")}


def requirements(modules: Collection[str], extras: Collection[str]) -> list[str]:
    """What the hosts need for bertgpt with these extras, and for the modules that the user's files import."""
    lines = ["jax[tpu]"]
    for requirement in map(Requirement, importlib.metadata.requires("bertgpt") or []):
        marker = requirement.marker
        applies = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and requirement.name not in _LAPTOP_ONLY:
            requirement.marker = None
            lines.append(str(requirement))
    if modules:
        packages_of = importlib.metadata.packages_distributions()
        packages = {package for module in modules for package in packages_of.get(module, [])}
        lines += [_with_origin(package) for package in sorted(packages)]
    return lines


def _with_origin(package: str) -> str:
    """A package that came from no index must not be taken for the one of the same name that an index has."""
    origin = json.loads(importlib.metadata.distribution(package).read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{package} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{folder}"
    if "dir_info" in origin and importlib.metadata.distribution(package).read_text("INSTALLER") != "conda":
        return f"{package} @ {origin['url']}"  # `resolve` refuses it.
    return package


def resolve(required: bytes, preferred: bytes) -> bytes:
    """Every package of a host, with its version. That is this machine's, wherever a host can have it."""
    for line in required.decode().splitlines():
        package, _, url = line.partition(" @ ")
        advice = "put its source beside your config, or install it from an index or a git URL"
        require(not url.startswith(("file:", "git+file:")), f"{package} is only on this machine: {advice}")

    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "requirements.txt").write_bytes(required)
        output = Path(folder, "resolved.txt")
        output.write_bytes(preferred)  # uv keeps the versions in an earlier output where it can.
        command = [sys.executable, "-m", "uv", "pip", "compile", "requirements.txt", f"--output-file={output.name}"]
        command += [f"--python-version={python}", f"--python-platform={_HOST_PLATFORM}", f"--python={sys.executable}"]
        command += ["--quiet", "--no-header", "--no-annotate"]
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if process.returncode:
            raise UserError(f"the hosts could not install their packages: {one_line(process.stderr, limit=500)}")
        resolved = output.read_bytes()

    here = _versions(preferred)
    changes = [
        f"{name} {version}" for name, version in _versions(resolved).items() if here.get(name, version) != version
    ]
    if changes:
        console.warn(f"the hosts cannot have all of this machine's versions, and get {', '.join(changes)}")
    return resolved


def _versions(pins: bytes) -> dict[str, str]:
    return dict(line.split("==", 1) for line in pins.decode().splitlines() if "==" in line)


def hub_commits(
    models: Collection[str], workdir: Path, has_token: bool, data_sets: Collection[str] = ()
) -> dict[str, str]:
    """The variables that give every host the same commit of each `hf:` name, in this launch and in later ones."""
    data_set_revisions = {hub_data.whole_set(name): hub_data.look_up(name) for name in sorted(data_sets)}
    model_revisions = {}
    for name in sorted(models):
        with naming(name):
            model_revisions[name] = hub_models.look_up(name)
    for name, revision in (*data_set_revisions.items(), *model_revisions.items()):
        advice = "put your token in Secret Manager, and pass --secret HF_TOKEN=SECRET"
        require(has_token or not revision.needs_token, f"{name} is gated or private: {advice}")

    variables = {}
    if model_revisions:
        variables[hub.MODEL_PINS] = _first_commits(model_revisions, workdir / ".launch" / "hub.json")
    if data_set_revisions:
        variables[hub.DATA_SET_PINS] = _first_commits(data_set_revisions, workdir / ".launch" / "hub-data-sets.json")
    return variables


def _first_commits(revisions: dict[str, hub.Revision], path: Path) -> str:
    """Records the commits of the names that are new to `path`, and returns all that it has, in JSON."""
    commits = records.read(path, _FORMAT, {"commits": {"*": str}})["commits"] if storage.exists(path) else {}
    for name, revision in revisions.items():
        commits.setdefault(name, revision.commit)
    records.write(path, _FORMAT, {"commits": commits})
    return json.dumps(commits)
