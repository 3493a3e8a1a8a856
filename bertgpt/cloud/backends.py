"""The three places where a launch can run, each with the commands that start, find and remove it there."""

import abc
import json
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from bertgpt.cloud import host
from bertgpt.devices import tpus
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require

IMAGE = "gcr.io/google.com/cloudsdktool/google-cloud-cli:slim"  # Any with bash, gcloud and pip will do.
Command = list[str]


class Refused(UserError):
    """gcloud or kubectl did not do as asked."""


def call(command: Command, files: dict[str, str] | None = None) -> str:
    """Runs a command, without a shell, in a folder that holds `files`."""
    require(shutil.which(command[0]), f"{command[0]} is not installed, or not on the PATH: see docs/tpu.md")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files or {}).items():
            Path(folder, name).write_text(content)
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Refused(f"{command[0]} failed: {' '.join(done.stderr.split())[-600:]}")
    return done.stdout


@dataclass(frozen=True)
class Backend(abc.ABC):
    """Its fields are all that is recorded of a launch, and enough to start it again."""

    workdir: str
    id: str  # Of this launch, among those in one workdir.
    on: str
    zone: str
    project: str
    slices: int = 1
    spot: bool = False
    max_restarts: int = 5
    service_account: str | None = None
    tpu: str | None = None  # The name of one that exists.
    image: str = IMAGE
    context: str | None = None  # kubectl's.

    via: ClassVar[str]
    ended: ClassVar[tuple[str, ...]]
    """The states in which nothing runs, or will."""

    def __post_init__(self) -> None:
        forms = {
            "zone": (r"[a-z][a-z0-9-]*", "us-east5-a"),
            "project": (r"[a-z][a-z0-9:.-]*", "my-project"),
            "tpu": (r"[a-zA-Z][\w-]*", "my-tpu"),
            "service_account": (r"\w[\w.-]*(@[\w.-]+)?", "trainer@my-project.iam.gserviceaccount.com"),
        }
        for name, (form, example) in forms.items():
            value = getattr(self, name)
            wrong = f"--{name.replace('_', '-')}={value!r} is not a valid name: it should look like {example}"
            require(value is None or re.fullmatch(form, value, re.ASCII), wrong)
        require(self.hardware.chip.platform == "tpu", f"launch creates TPUs only, and --on={self.on} is a GPU")
        require(self.max_restarts >= 0, "--max-restarts must be 0 or more")
        require(
            not re.search(r"[*?\[\]#\x00-\x1f]", self.workdir),
            f"{self.workdir!r}: gcloud would read *, ?, # or brackets as a pattern, so choose a workdir without them",
        )

    @property
    def hardware(self) -> tpus.Tpu:
        return tpus.find(self.on, self.slices)

    @property
    def name(self) -> str:
        """Of the cloud resource. It follows from the workdir alone, and leaves room in a pod's 63 characters."""
        words = re.sub("[^a-z0-9]+", "-", self.workdir.rpartition("/")[2].lower())[:16].strip("-")
        return "-".join(filter(None, ["bertgpt", words, storage.fingerprint(self.workdir)[:8]]))

    @property
    def state(self) -> Path:
        """Holds the code, the logs, a request to stop, and in the end the status."""
        return storage.to_path(self.workdir) / ".launch" / self.id

    @abc.abstractmethod
    def files(self) -> dict[str, str]:
        """What `start` needs."""

    @abc.abstractmethod
    def start(self) -> Command: ...

    @abc.abstractmethod
    def describe(self) -> Command: ...

    @abc.abstractmethod
    def remove(self) -> Command | None: ...

    def look(self) -> str | None:
        """Its state, or None if it is not there."""
        try:
            return self._state(json.loads(call(self.describe())))
        except Refused as error:
            if re.search(r"NOT_FOUND|\(NotFound\)", str(error)):
                return None
            raise

    def _state(self, described: dict[str, Any]) -> str:
        return described["state"]

    def _gcloud(self, *words: str) -> Command:
        return ["gcloud", "compute", "tpus", *words, f"--zone={self.zone}", f"--project={self.project}", "--quiet"]


class Queued(Backend):
    """A queued resource, whose hosts run the script at every boot and delete it when the job ends."""

    via = "queued"
    ended = ("SUSPENDED", "FAILED")

    def files(self) -> dict[str, str]:
        resource = f"projects/{self.project}/locations/{self.zone}/queuedResources/{self.name}"
        return {"host.sh": host.script(self.state, self.max_restarts, resource)}

    def start(self) -> Command:
        chip = self.hardware.chip
        require(chip.runtime, f"{self.on} is not offered as a queued resource: use --via gke")
        several = [f"--node-count={self.slices}", f"--node-prefix={self.name}"]
        return self._gcloud(
            *("queued-resources", "create", self.name),
            *(several if self.slices > 1 else [f"--node-id={self.name}"]),
            f"--accelerator-type={chip.cloud_name}-{self.hardware.size}",
            f"--runtime-version={chip.runtime}",
            "--metadata-from-file=startup-script=host.sh",
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
            *["--spot"] * self.spot,
            *[f"--service-account={self.service_account}"] * bool(self.service_account),
        )

    def describe(self) -> Command:
        return self._gcloud("queued-resources", "describe", self.name, "--format=json")

    def remove(self) -> Command:
        return self._gcloud("queued-resources", "delete", self.name, "--force")

    def _state(self, described: dict[str, Any]) -> str:
        if reason := described["state"].get("failedData", {}).get("error", {}).get("message"):
            console.say_once(f"The request for a TPU failed: {' '.join(reason.split())}")
        return described["state"]["state"]


class Existing(Backend):
    """The user's own TPU, which is never deleted."""

    via = "existing"
    ended = ("STOPPED", "PREEMPTED", "TERMINATED")

    @property
    def name(self) -> str:
        return str(self.tpu)

    def files(self) -> dict[str, str]:
        return {"host.sh": host.script(self.state, self.max_restarts)}

    def start(self) -> Command:
        require(self.slices == 1, "--tpu names one slice, so it cannot go with --slices")
        require(not (self.spot or self.service_account), "--spot and --service-account are for a new TPU, not --tpu")
        copy = f"/tmp/bertgpt-{self.id}.sh"
        fetch = shlex.join(["gcloud", "storage", "cp", str(self.state / "host.sh"), copy])
        command = f"{fetch} && {{ setsid bash {copy} </dev/null >/dev/null 2>&1 & }}"
        return self._gcloud("tpu-vm", "ssh", self.name, "--worker=all", f"--command={command}")

    def describe(self) -> Command:
        return self._gcloud("tpu-vm", "describe", self.name, "--format=json")

    def remove(self) -> None:
        return None


class Gke(Backend):
    """A JobSet, which does the restarting itself."""

    via = "gke"
    ended = ("Completed", "Failed")

    def files(self) -> dict[str, str]:
        return {"jobset.yaml": yaml.dump(self._manifest(), Dumper=_Readable, sort_keys=False)}

    def start(self) -> Command:
        return self._kubectl("create", "--filename=jobset.yaml")

    def describe(self) -> Command:
        return self._kubectl("get", "jobset", self.name, "--output=json")

    def remove(self) -> Command:
        return self._kubectl("delete", "jobset", self.name, "--cascade=foreground", "--ignore-not-found")

    def _state(self, described: dict[str, Any]) -> str:
        return described.get("status", {}).get("terminalState") or "Active"

    def _kubectl(self, *words: str) -> Command:
        return ["kubectl", *words, *[f"--context={self.context}"] * bool(self.context)]

    def _manifest(self) -> dict[str, Any]:
        tpu, label = self.hardware, "cloud.google.com/"
        hosts = max(1, tpu.chips // 4)
        nodes = {f"{label}gke-tpu-accelerator": tpu.chip.gke_name, f"{label}gke-tpu-topology": tpu.shape}
        nodes |= {f"{label}gke-spot": "true"} if self.spot else {}
        if tpu.generation == "tpu7x" and hosts > 1:
            nodes[f"{label}placement-policy-name"] = f"{tpu.generation}-{tpu.size}-{tpu.shape}-placement-policy"
        container = {
            "name": "train",
            "image": self.image,
            "command": ["bash", "-c", host.script(self.state, None).replace("$", "$$")],  # Kubernetes expands $(X).
            "ports": [{"containerPort": port} for port in (8471, 8080, 8482)],  # The TPU runtime's, and JAX's.
            "resources": {"limits": {"google.com/tpu": tpu.chips // hosts}},
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 300,
            "nodeSelector": nodes,
            "containers": [container],
        }
        if self.service_account:
            pod["serviceAccountName"] = self.service_account.partition("@")[0]
        else:  # The host's network is faster, but a pod on it acts as its node and not as its own account.
            pod |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
        # A Job tells the JobSet which of these it met only in its message.
        failures = [
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2, 75, host.STOPPED]}},
            {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        ]
        matched = {"onJobFailureReasons": ["PodFailurePolicy"]}
        final = {"onJobFailureMessagePatterns": [f"exit code (2|{host.STOPPED}) "]}
        rules = [
            {"name": "final", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"], **final},
            {"name": "preempted", "action": "RestartJobSetAndIgnoreMaxRestarts", **matched},
        ]
        job = {
            "completionMode": "Indexed",
            "parallelism": hosts,
            "completions": hosts,
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": failures},
            "template": {"spec": pod},
        }
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": {
                "name": self.name,
                "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": f"{label}gke-nodepool"},
            },
            "spec": {
                "failurePolicy": {
                    "maxRestarts": self.max_restarts,
                    "restartStrategy": "BlockingRecreate",
                    "rules": rules,
                },
                "replicatedJobs": [{"name": "slice", "replicas": self.slices, "template": {"spec": job}}],
            },
        }


class _Readable(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


PLACES: dict[str, type[Backend]] = {backend.via: backend for backend in (Queued, Existing, Gke)}
