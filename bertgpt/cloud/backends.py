"""The back ends of a launch (a queued resource, an existing TPU, GKE), and their gcloud or kubectl commands."""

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

IMAGE = "gcr.io/google.com/cloudsdktool/google-cloud-cli:slim"  # Any image with bash, gcloud and pip will do.
Command = list[str]

_GKE_LABEL = "cloud.google.com/"
_CHIPS_PER_HOST = 4
_PORTS = (8471, 8080, 8482)  # The TPU runtime's, and JAX's.
_MAX_ERROR_LENGTH = 600
# For each field that ends up in a command: its pattern, and an example for the error message.
_NAME_FORMATS = {
    "zone": (r"[a-z][a-z0-9-]*", "us-east5-a"),
    "project": (r"[a-z][a-z0-9:.-]*", "my-project"),
    "tpu": (r"[a-zA-Z][\w-]*", "my-tpu"),
    "service_account": (r"\w[\w.-]*(@[\w.-]+)?", "trainer@my-project.iam.gserviceaccount.com"),
}


class CommandFailed(UserError):
    """gcloud or kubectl exited with an error."""


def call(command: Command, files: dict[str, str] | None = None) -> str:
    """Runs a command, without a shell, in a temporary folder that holds `files`. Returns its standard output."""
    program = command[0]
    require(shutil.which(program), f"{program} is not installed, or not on the PATH: see docs/tpu.md")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files or {}).items():
            Path(folder, name).write_text(content)
        process = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if process.returncode:
        message = " ".join(process.stderr.split())
        raise CommandFailed(f"{program} failed: {message[-_MAX_ERROR_LENGTH:]}")
    return process.stdout


@dataclass(frozen=True)
class Backend(abc.ABC):
    """Where one launch runs. Its fields are stored in `launch.json`, and are enough to start it again."""

    workdir: str
    id: str  # Tells this launch from others in the same workdir.
    on: str  # The accelerator, as in v5e-8.
    zone: str
    project: str
    slices: int = 1
    spot: bool = False
    max_restarts: int = 5
    service_account: str | None = None
    tpu: str | None = None  # The name of an existing TPU.
    image: str = IMAGE
    context: str | None = None  # The kubectl context.

    via: ClassVar[str]
    terminal_states: ClassVar[tuple[str, ...]]
    """The states of the cloud resource in which nothing runs, or ever will."""

    def __post_init__(self) -> None:
        for field, (pattern, example) in _NAME_FORMATS.items():
            value = getattr(self, field)
            require(
                value is None or re.fullmatch(pattern, value, re.ASCII),
                f"--{field.replace('_', '-')}={value!r} is not a valid name: it should look like {example}",
            )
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
        """The cloud resource's name. It depends only on the workdir, and leaves room in a pod name's 63 characters."""
        _parent, _, folder = self.workdir.rpartition("/")
        slug = re.sub("[^a-z0-9]+", "-", folder.lower())[:16].strip("-")
        digest = storage.fingerprint(self.workdir)[:8]
        return f"bertgpt-{slug}-{digest}" if slug else f"bertgpt-{digest}"

    @property
    def launch_dir(self) -> Path:
        """The folder in the bucket that holds the code, the logs, any request to stop, and finally the exit status."""
        return storage.to_path(self.workdir) / ".launch" / self.id

    @abc.abstractmethod
    def files(self) -> dict[str, str]:
        """The files that the start command needs."""

    @abc.abstractmethod
    def start_command(self) -> Command: ...

    @abc.abstractmethod
    def describe_command(self) -> Command: ...

    @abc.abstractmethod
    def delete_command(self) -> Command | None:
        """None if the resource is not ours to delete."""

    def query_state(self) -> str | None:
        """The cloud resource's state, or None if it does not exist."""
        try:
            description = call(self.describe_command())
        except CommandFailed as error:
            if re.search(r"NOT_FOUND|\(NotFound\)", str(error)):
                return None
            raise
        return self._parse_state(json.loads(description))

    def _parse_state(self, description: dict[str, Any]) -> str:
        return description["state"]

    def _gcloud(self, *words: str) -> Command:
        return ["gcloud", "compute", "tpus", *words, f"--zone={self.zone}", f"--project={self.project}", "--quiet"]


class Queued(Backend):
    """A queued resource. Its hosts run the script at every boot, and delete the resource when the job ends."""

    via = "queued"
    terminal_states = ("SUSPENDED", "FAILED")

    def files(self) -> dict[str, str]:
        resource = f"projects/{self.project}/locations/{self.zone}/queuedResources/{self.name}"
        return {"host.sh": host.script(self.launch_dir, self.max_restarts, resource)}

    def start_command(self) -> Command:
        chip = self.hardware.chip
        require(chip.runtime, f"{self.on} is not offered as a queued resource: use --via gke")
        if self.slices > 1:
            flags = [f"--node-count={self.slices}", f"--node-prefix={self.name}"]
        else:
            flags = [f"--node-id={self.name}"]
        flags += [
            f"--accelerator-type={chip.cloud_name}-{self.hardware.size}",
            f"--runtime-version={chip.runtime}",
            "--metadata-from-file=startup-script=host.sh",
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
        ]
        if self.spot:
            flags.append("--spot")
        if self.service_account:
            flags.append(f"--service-account={self.service_account}")
        return self._gcloud("queued-resources", "create", self.name, *flags)

    def describe_command(self) -> Command:
        return self._gcloud("queued-resources", "describe", self.name, "--format=json")

    def delete_command(self) -> Command:
        return self._gcloud("queued-resources", "delete", self.name, "--force")

    def _parse_state(self, description: dict[str, Any]) -> str:
        if reason := description["state"].get("failedData", {}).get("error", {}).get("message"):
            console.say_once(f"The request for a TPU failed: {' '.join(reason.split())}")
        return description["state"]["state"]


class Existing(Backend):
    """The user's own TPU, which is never deleted."""

    via = "existing"
    terminal_states = ("STOPPED", "PREEMPTED", "TERMINATED")

    @property
    def name(self) -> str:
        return str(self.tpu)

    def files(self) -> dict[str, str]:
        return {"host.sh": host.script(self.launch_dir, self.max_restarts)}

    def start_command(self) -> Command:
        require(self.slices == 1, "--tpu names one slice, so it cannot go with --slices")
        require(not (self.spot or self.service_account), "--spot and --service-account are for a new TPU, not --tpu")
        script = f"/tmp/bertgpt-{self.id}.sh"
        download = shlex.join(["gcloud", "storage", "cp", str(self.launch_dir / "host.sh"), script])
        remote_command = f"{download} && {{ setsid bash {script} </dev/null >/dev/null 2>&1 & }}"
        return self._gcloud("tpu-vm", "ssh", self.name, "--worker=all", f"--command={remote_command}")

    def describe_command(self) -> Command:
        return self._gcloud("tpu-vm", "describe", self.name, "--format=json")

    def delete_command(self) -> None:
        return None


class Gke(Backend):
    """A Kubernetes JobSet, which restarts the hosts itself."""

    via = "gke"
    terminal_states = ("Completed", "Failed")

    def files(self) -> dict[str, str]:
        return {"jobset.yaml": yaml.dump(self._jobset(), Dumper=_BlockScalarDumper, sort_keys=False)}

    def start_command(self) -> Command:
        return self._kubectl("create", "--filename=jobset.yaml")

    def describe_command(self) -> Command:
        return self._kubectl("get", "jobset", self.name, "--output=json")

    def delete_command(self) -> Command:
        return self._kubectl("delete", "jobset", self.name, "--cascade=foreground", "--ignore-not-found")

    def _parse_state(self, description: dict[str, Any]) -> str:
        return description.get("status", {}).get("terminalState") or "Active"

    def _kubectl(self, *words: str) -> Command:
        command = ["kubectl", *words]
        if self.context:
            command.append(f"--context={self.context}")
        return command

    @property
    def _hosts_per_slice(self) -> int:
        return max(1, self.hardware.chips // _CHIPS_PER_HOST)

    def _jobset(self) -> dict[str, Any]:
        # A Job tells the JobSet which of its own failure rules it met only in its message.
        rules = [
            {
                "name": "final",
                "action": "FailJobSet",
                "onJobFailureReasons": ["PodFailurePolicy"],
                "onJobFailureMessagePatterns": [f"exit code ({host.USER_ERROR}|{host.STOPPED}) "],
            },
            {
                "name": "preempted",
                "action": "RestartJobSetAndIgnoreMaxRestarts",
                "onJobFailureReasons": ["PodFailurePolicy"],
            },
        ]
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": {
                "name": self.name,
                "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": f"{_GKE_LABEL}gke-nodepool"},
            },
            "spec": {
                "failurePolicy": {
                    "maxRestarts": self.max_restarts,
                    "restartStrategy": "BlockingRecreate",
                    "rules": rules,
                },
                "replicatedJobs": [{"name": "slice", "replicas": self.slices, "template": {"spec": self._job_spec()}}],
            },
        }

    def _job_spec(self) -> dict[str, Any]:
        """The Kubernetes Job of one slice, with a pod for each host."""
        exit_codes = [host.USER_ERROR, host.INTERRUPTED, host.STOPPED]
        rules = [
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": exit_codes}},
            {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        ]
        return {
            "completionMode": "Indexed",
            "parallelism": self._hosts_per_slice,
            "completions": self._hosts_per_slice,
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": rules},
            "template": {"spec": self._pod_spec()},
        }

    def _pod_spec(self) -> dict[str, Any]:
        script = host.script(self.launch_dir, None).replace("$", "$$")  # Kubernetes expands $(X).
        container = {
            "name": "train",
            "image": self.image,
            "command": ["bash", "-c", script],
            "ports": [{"containerPort": port} for port in _PORTS],
            "resources": {"limits": {"google.com/tpu": self.hardware.chips // self._hosts_per_slice}},
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 300,
            "nodeSelector": self._node_selector(),
            "containers": [container],
        }
        if self.service_account:
            account_name, _, _domain = self.service_account.partition("@")
            pod["serviceAccountName"] = account_name
        else:  # The host's network is faster, but a pod on it acts as its node and not as its own account.
            pod |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
        return pod

    def _node_selector(self) -> dict[str, str]:
        tpu = self.hardware
        labels = {"gke-tpu-accelerator": tpu.chip.gke_name, "gke-tpu-topology": tpu.shape}
        if self.spot:
            labels["gke-spot"] = "true"
        if tpu.generation == "tpu7x" and self._hosts_per_slice > 1:
            labels["placement-policy-name"] = f"{tpu.generation}-{tpu.size}-{tpu.shape}-placement-policy"
        return {_GKE_LABEL + name: value for name, value in labels.items()}


class _BlockScalarDumper(yaml.SafeDumper):
    """Writes a string of several lines as a block, so that the script stays readable."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


BACKENDS: dict[str, type[Backend]] = {backend.via: backend for backend in (Queued, Existing, Gke)}
