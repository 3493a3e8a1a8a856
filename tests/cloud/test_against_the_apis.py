"""The commands against the real gcloud, their requests against the APIs' discovery documents, and the manifests
against JobSet's schema."""

import importlib.resources
import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.parse
from pathlib import Path
from unittest import mock

import pytest
import yaml

from bertgpt.cloud import host, startup, watcher
from bertgpt.cloud.backends import Compute, Queued

BASE = "launch", "--config=gpt", "--config.batch_size=64", "--zone=us-east5-a", "--project=my-project", "--no-plan"
PRIVATE = "--network=net --subnetwork=inner --internal-ips --label=team=nlp"
ACCOUNT = "--service-account=a@my-project.iam.gserviceaccount.com"
LAUNCHES = {
    "existing": "--on=v6e-16 --tpu=mine",
    "queued spot": f"--on=v6e-16 --spot --max-hours=2 {ACCOUNT} {PRIVATE} --runtime-version=v2-other",
    "queued slices": "--on=v5e-16 --slices=2",
    "queued flex": f"--on=v6e-8 --flex-start --max-hours=2 {PRIVATE}",
    "queued reserved": "--on=v5p-8 --reservation=ours",
    "compute spot": f"--via=compute --on=v6e-8 --spot --max-hours=2 {ACCOUNT} {PRIVATE}",
    "compute slice": "--via=compute --on=v5p-32 --max-hours=2",
    "compute flex": "--via=compute --on=v6e-16 --flex-start --max-hours=2",
    "compute reserved": "--via=compute --on=tpu7x-8 --reservation=ours",
}
DOCUMENTS = ("tpu.v2", "tpu.v2alpha1", "compute.v1", "policytroubleshooter.v3", "secretmanager.v1", "storage.v1")


class Discovery:
    """Google's own description of its APIs, as its Python client carries it."""

    def __init__(self):
        folder = importlib.resources.files(pytest.importorskip("googleapiclient")) / "discovery_cache/documents"
        self.documents = [json.loads((folder / f"{name}.json").read_text()) for name in DOCUMENTS]

    def check(self, verb, url, body=None):
        """Returns the id of the method that takes this request."""
        url = urllib.parse.urlsplit(url)
        for document in self.documents:
            for method in self._methods(document):
                path = f"/{document['servicePath']}{method.get('flatPath', method['path'])}"
                if verb == method["httpMethod"] and re.fullmatch(re.sub("{[^}]+}", "[^/]+", path), url.path):
                    assert not url.netloc or f"https://{url.netloc}/" == document["rootUrl"]
                    parameters = method.get("parameters", {}) | document["parameters"]
                    assert urllib.parse.parse_qs(url.query).keys() <= parameters.keys()
                    if body is not None:
                        self._check_value(document, body, method["request"])
                    return method["id"]
        raise AssertionError(f"no API has {verb} {url.path}")

    def _methods(self, resource):
        yield from resource.get("methods", {}).values()
        for inner in resource.get("resources", {}).values():
            yield from self._methods(inner)

    def _check_value(self, document, value, schema):
        schema = document["schemas"].get(schema.get("$ref"), schema)
        kinds = {"object": dict, "array": list, "string": str, "boolean": bool, "integer": int}
        assert isinstance(value, kinds[schema["type"]]) and value in schema.get("enum", [value]), (value, schema)
        for key, item in value.items() if isinstance(value, dict) else ():
            self._check_value(document, item, schema.get("additionalProperties") or schema["properties"][key])
        for item in value if isinstance(value, list) else ():
            self._check_value(document, item, schema["items"])


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*path, key))


def through_real_gcloud(commands, folder):
    if not (gcloud := os.environ.get("BERTGPT_TEST_GCLOUD")):
        pytest.skip("BERTGPT_TEST_GCLOUD is not set")
    offline = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | {
        "CLOUDSDK_CONFIG": str(folder / "config"),
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_CORE_PROJECT": "my-project",
        "PATH": f"{os.path.dirname(gcloud)}:{os.environ['PATH']}",
    }

    def isolated(*command, **options):
        command = [shutil.which("unshare"), "--net", "--map-root-user", *command]
        done = subprocess.run(command, env=offline, cwd=folder, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    python, root = isolated(gcloud, "info", "--format=value(basic.python_location,installation.sdk_root)").split()
    (folder / "host.sh").write_text("#!/bin/bash")
    isolated(python, Path(__file__).with_name("real_gcloud.py"), root, input=json.dumps(commands))
    return json.loads((folder / "results.json").read_text())


@pytest.mark.gcloud
def test_the_real_gcloud_turns_every_command_into_the_request_that_we_mean(cli, cloud, bucket, tmp_path, monkeypatch):
    discovery = Discovery()
    commands = {}
    for name, options in LAUNCHES.items():
        found = cli.json(*BASE, "--workdir=gs://bucket/a", "--dry-run", *options.split())
        commands |= {(name, index): command for index, command in enumerate(found["commands"])}

    # A launch on the stand-in gives the commands that a dry run does not show.
    monkeypatch.setattr(startup, "script", lambda *_: "")
    cloud.secrets["hub"] = "a token"
    cloud.has_private_access = True
    cloud.zones["us-east5-a"] = "full"
    with mock.patch.object(watcher, "watch", side_effect=KeyboardInterrupt):
        options = "--via=compute", "--on=v6e-4", "--secret=HF_TOKEN=hub", "--internal-ips"
        cli(*BASE, *options, f"--workdir={bucket}", status=75)
    cli("launch", "list", "--project=my-project")
    cli("launch", "status", bucket)
    with mock.patch("bertgpt.cloud.tools.call", lambda command: cloud.command_lines.append(command) or ""):
        host.Supervisor._read_secret(mock.Mock(), "projects/other/secrets/hub/versions/3")
    (copy,) = re.findall(r'gcloud storage cp (.*) "\$1" "\$2"', startup._SCRIPT)
    cloud.command_lines.append(["gcloud", "storage", "cp", *shlex.split(copy), "gs://bucket/status", "ended"])
    commands |= {("other", n): command for n, command in enumerate(cloud.command_lines) if command[0] == "gcloud"}
    commands["wrong", 0] = [*commands["queued spot", 0], "--no-such-flag"]

    results = dict(zip(commands, through_real_gcloud(list(commands.values()), tmp_path), strict=True))
    assert not results.pop(("wrong", 0))["requests"]
    bodies = {}
    for key, result in results.items():
        assert result["requests"], (commands[key], result["error"])
        for request in result["requests"]:
            if request["body"] is not None:
                method = discovery.check(request["method"], request["url"], request["body"])
                bodies[key[0], method.split(".")[-2]] = request["body"]

    def node(name):
        return bodies[name, "queuedResources"]["tpu"]["nodeSpec"][0]["node"]

    assert "spot" in bodies["queued spot", "queuedResources"]
    assert "validUntilTime" in bodies["queued spot", "queuedResources"]["queueingPolicy"]
    for name in ("queued spot", "queued flex"):
        assert node(name)["networkConfig"] == {"network": "net", "subnetwork": "inner", "enableExternalIps": False}
        assert node(name)["labels"] == {"launched-by": "bertgpt", "team": "nlp"}
        assert node(name)["description"] == "gs://bucket/a"
    flex = bodies["queued flex", "queuedResources"]
    assert flex["provisioningModel"] == "FLEX_START"
    assert float(flex["runDuration"]["maxRunDuration"].removesuffix("s")) == pytest.approx(7200, abs=60)
    assert bodies["queued reserved", "queuedResources"]["reservationName"].endswith("us-east5-a/reservations/ours")

    def machine(name):
        return bodies[name, "instanceTemplates"]["properties"]

    spot = machine("compute spot")
    assert spot["machineType"] == "ct6e-standard-8t" and not spot["networkInterfaces"][0].get("accessConfigs")
    assert spot["networkInterfaces"][0]["subnetwork"].endswith("regions/us-east5/subnetworks/inner")
    assert spot["scheduling"]["provisioningModel"] == "SPOT" and not spot["scheduling"].get("automaticRestart")
    assert machine("compute slice")["scheduling"]["terminationTime"]
    assert machine("compute slice")["scheduling"]["automaticRestart"]
    assert int(machine("compute flex")["scheduling"]["maxRunDuration"]["seconds"]) == pytest.approx(7200, abs=60)
    assert machine("compute reserved")["reservationAffinity"]["values"] == ["ours"]
    group = bodies["compute slice", "instanceGroupManagers"]
    assert (group["targetSize"], group["targetSizePolicy"]["mode"]) == (4, "BULK")
    assert bodies["compute slice", "resourcePolicies"]["workloadPolicy"]["acceleratorTopology"] == "2x2x4"


@pytest.mark.gcloud
@pytest.mark.parametrize(
    "route, method",
    [(Queued, "tpu.projects.locations.queuedResources.delete"), (Compute, "compute.instanceGroupManagers.delete")],
)
def test_a_hosts_own_request_is_in_the_discovery_document(route, method):
    script = route("gs://bucket/a", "id", "v6e-4", "us-east5-a", "my-project").files()["host.sh"]
    (url,) = shlex.split(re.search("^release_url=(.*)", script, re.MULTILINE)[1])
    assert Discovery().check("DELETE", url) == method


@pytest.mark.gcloud
@pytest.mark.parametrize(
    "options",
    [
        "--on=v5p-32 --slices=2 --spot --service-account=trainer",
        "--on=v6e-4 --flex-start --queue=research --max-hours=3 --label=team=nlp --image=mine --no-install",
        "--on=tpu7x-16 --reservation=ours --max-hours=3",
    ],
)
def test_the_manifest_keeps_to_jobsets_schema(cli, options):
    """Kubeflow generates these classes from JobSet's OpenAPI schema. They drop a field that it does not have."""
    models = pytest.importorskip("kubeflow_trainer_api.models")
    found = cli.json(*BASE, "--via=gke", "--workdir=gs://bucket/a", "--dry-run", *options.split())
    manifest = yaml.safe_load(found["files"]["jobset.yaml"])
    kept = models.JobsetV1alpha2JobSet.from_dict(manifest).to_dict()
    assert set(leaves(manifest)) - set(leaves(kept)) == set()
