"""The routes through the Cloud TPU API: a queued resource, or a TPU that the user already has."""

import shlex
from typing import Any

from bertgpt.cloud import tools
from bertgpt.cloud.backends.backend import MACHINE_OPTIONS, Backend, Phase, State
from bertgpt.cloud.tools import Command
from bertgpt.utils.errors import one_line, require

_PHASES = {
    "ACCEPTED": Phase.WAITING,
    "WAITING_FOR_RESOURCES": Phase.WAITING,
    "ACTIVE": Phase.RUNNING,
    "SUSPENDED": Phase.LOST,
    "FAILED": Phase.LOST,
}
# INVALID_ARGUMENT, NOT_FOUND, PERMISSION_DENIED, FAILED_PRECONDITION and UNAUTHENTICATED, in `google.rpc.Code`.
_LASTING_CODES = (3, 5, 7, 9, 16)


class Queued(Backend):
    """A queued resource. Its hosts run the script at every boot, and delete the resource when the job ends."""

    via = "queued"
    title = "a queued resource"
    options = MACHINE_OPTIONS
    delete_permission = "tpu.nodes.delete"
    delete_role = "roles/tpu.admin"

    def files(self) -> dict[str, str]:
        resource = f"projects/{self.project}/locations/{self.zone}/queuedResources/{self.name}"
        return {"host.sh": self.script(self.max_restarts, f"https://tpu.googleapis.com/v2/{resource}?force=true")}

    def start_commands(self) -> list[Command]:
        chip = self.hardware.chip
        require(chip.runtime, f"{self.on} is not offered as a queued resource: use --via compute or --via gke")
        if self.slices > 1:
            flags = [f"--node-count={self.slices}", f"--node-prefix={self.name}"]
        else:
            flags = [f"--node-id={self.name}"]
        flags += [
            f"--accelerator-type={chip.cloud_name}-{self.hardware.size}",
            f"--runtime-version={self.runtime_version or chip.runtime}",
            *self.host_flags(),
        ]
        if self.subnetwork:
            flags.append(f"--subnetwork={self.subnetwork}")
        if self.internal_ips:
            flags.append("--internal-ips")
        if self.deadline:  # No TPU is granted after it.
            flags.append(f"--valid-until-time={self.deadline_text}")

        if self.spot:
            flags.append("--spot")
        if self.flex_start:
            flags += ["--provisioning-model=flex-start", f"--max-run-duration={self.seconds_left}s"]
        if self.reservation:
            flags += ["--provisioning-model=reservation-bound", f"--reservation={self.reservation}"]
        track = ["alpha"] if self.flex_start or self.reservation else []
        return [self.gcloud(*track, *self._words("create"), *flags)]

    def describe_command(self) -> Command:
        return self.gcloud(*self._words("describe"), "--format=json")

    def delete_commands(self) -> list[Command]:
        return [self.gcloud(*self._words("delete"), "--force")]

    def _words(self, action: str) -> list[str]:
        return ["compute", "tpus", "queued-resources", action, self.name, f"--zone={self.zone}"]

    def parse_state(self, description: dict[str, Any]) -> State:
        return queued_state(description)


def queued_state(description: dict[str, Any]) -> State:
    name = description["state"]["state"]
    error = description["state"].get("failedData", {}).get("error", {})
    reason = one_line(error.get("message", ""))
    if error.get("code") in _LASTING_CODES or tools.is_lasting(reason):
        return State(name, Phase.REFUSED, reason)
    return State(name, _PHASES.get(name, Phase.CHANGING), reason)


class Existing(Backend):
    """The user's own TPU, which is never deleted."""

    via = "existing"
    title = "--tpu"

    @property
    def name(self) -> str:
        return str(self.tpu)

    def files(self) -> dict[str, str]:
        return {"host.sh": self.script(self.max_restarts)}

    def start_commands(self) -> list[Command]:
        require(self.slices == 1, "--tpu names one slice, so it cannot go with --slices")
        require(not (self.spot or self.service_account), "--spot and --service-account are for a new TPU, not --tpu")
        script = f"/tmp/bertgpt-{self.id}.sh"
        download = shlex.join(["gcloud", "storage", "cp", str(self.launch_dir / "host.sh"), script])
        remote_command = f"{download} && {{ setsid bash {script} </dev/null >/dev/null 2>&1 & }}"
        return [self._gcloud("ssh", "--worker=all", f"--command={remote_command}")]

    def describe_command(self) -> Command:
        return self._gcloud("describe", "--format=json")

    def delete_commands(self) -> list[Command]:
        return []

    def _gcloud(self, action: str, *flags: str) -> Command:
        return self.gcloud("compute", "tpus", "tpu-vm", action, self.name, *flags, f"--zone={self.zone}")

    def parse_state(self, description: dict[str, Any]) -> State:
        name = description["state"]
        if name in ("STOPPED", "PREEMPTED", "TERMINATED"):
            return State(name, Phase.LOST)
        return State(name, Phase.RUNNING if name == "READY" else Phase.CHANGING)
