"""The Compute Engine route: a managed instance group, made from an instance template."""

import json
from typing import Any

from bertgpt.cloud import tools
from bertgpt.cloud.backends.backend import CHIPS_PER_HOST, MACHINE_OPTIONS, Backend, Phase, State
from bertgpt.cloud.tools import Command, call
from bertgpt.utils.errors import one_line, require

_IMAGE_PROJECT = "ubuntu-os-accelerator-images"
_BOOT_DISK = "100GB"  # The image's own 10 GB would not hold the packages and a hub model.
_MOST_CHIPS_IN_ONE_HOST = 8  # Only v6e has such a machine.


class Compute(Backend):
    """Its hosts run the script at every boot, and delete the group when the job ends.

    The template and the workload policy cannot be deleted before the group is, so a host leaves them. They are free.
    """

    via = "compute"
    title = "--via compute"
    options = MACHINE_OPTIONS
    delete_permission = "compute.instanceGroupManagers.delete"
    delete_role = "roles/compute.instanceAdmin.v1"

    @property
    def service_enforces_deadline(self) -> bool:
        return not (self.spot or self.reservation or self.flex_start)  # A group allows no end time for those.

    @property
    def recovers_unwatched(self) -> bool:
        return self._hosts == 1  # Compute Engine leaves a preempted slice of several hosts FAILED.

    @property
    def _hosts(self) -> int:
        tpu = self.hardware
        if tpu.chip.flat and tpu.chips <= _MOST_CHIPS_IN_ONE_HOST:
            return 1
        return tpu.chips // CHIPS_PER_HOST

    def files(self) -> dict[str, str]:
        group = f"projects/{self.project}/zones/{self.zone}/instanceGroupManagers/{self.name}"
        return {"host.sh": self.script(self.max_restarts, f"https://compute.googleapis.com/compute/v1/{group}")}

    def start_commands(self) -> list[Command]:
        require(self.hardware.chip.machine, f"Compute Engine does not offer {self.on}: use --via queued or --via gke")
        require(self.slices == 1, "Compute Engine cannot join slices: with --slices, use --via queued or --via gke")
        commands = [self.gcloud("compute", "instance-templates", "create", self.name, *self._template_flags())]
        group_flags = [f"--template={self.name}", f"--size={self._hosts}", f"--description={self.workdir}"]
        if self._hosts > 1:
            policy_flags = ["--type=high-throughput", f"--accelerator-topology={self.hardware.shape}"]
            commands.append(self._policies("create", "workload-policy", self.name, *policy_flags))
            group_flags += [
                "--target-size-policy-mode=bulk",
                "--default-action-on-vm-failure=do-nothing",
                f"--workload-policy=projects/{self.project}/regions/{self.region}/resourcePolicies/{self.name}",
            ]
        return [*commands, self._group("create", *group_flags)]

    def _template_flags(self) -> list[str]:
        chip = self.hardware.chip
        chips = self.hardware.chips // self._hosts
        flags = [
            f"--machine-type={chip.machine}-{chips}t",
            f"--image-family={self.runtime_version or chip.image_family}",
            f"--image-project={_IMAGE_PROJECT}",
            f"--boot-disk-size={_BOOT_DISK}",
            "--maintenance-policy=TERMINATE",
            *self.host_flags(),
        ]
        if chips == _MOST_CHIPS_IN_ONE_HOST:
            flags.append("--threads-per-core=1")
        if self.subnetwork:
            flags += [f"--subnet={self.subnetwork}", f"--region={self.region}"]
        if self.internal_ips:
            flags.append("--no-address")
        return flags + self._provisioning_flags()

    def _provisioning_flags(self) -> list[str]:
        if self.spot:  # A group refuses spot machines that delete themselves.
            return ["--provisioning-model=SPOT", "--instance-termination-action=STOP"]
        deletes = "--instance-termination-action=DELETE"
        if self.flex_start:
            return ["--provisioning-model=FLEX_START", f"--max-run-duration={self.seconds_left}s", deletes]
        if self.reservation:
            reservation = ["--reservation-affinity=specific", f"--reservation={self.reservation}"]
            return ["--provisioning-model=RESERVATION_BOUND", *reservation, deletes]
        if self.deadline:
            return [f"--termination-time={self.deadline_text}", deletes]
        return []

    def describe_command(self) -> Command:
        return self._group("describe", "--format=json")

    def delete_commands(self) -> list[Command]:
        commands = [self._group("delete"), self.gcloud("compute", "instance-templates", "delete", self.name)]
        if self._hosts > 1:
            commands.append(self._policies("delete", self.name))
        return commands

    def _group(self, action: str, *flags: str) -> Command:
        return self.gcloud("compute", "instance-groups", "managed", action, self.name, *flags, f"--zone={self.zone}")

    def _policies(self, *words: str) -> Command:
        return self.gcloud("compute", "resource-policies", *words, f"--region={self.region}")

    def parse_state(self, description: dict[str, Any]) -> State:
        state = group_state(description)
        if state.phase != Phase.WAITING:
            return state
        # A group never gives up, even for want of quota. Only its errors show that.
        progress = description["status"].get("bulkInstanceOperation", {}).get("lastProgressCheck", {})
        errors = progress.get("error", progress).get("errors", [])
        for instance in json.loads(call(self._group("list-instances", "--format=json"))):
            errors += instance.get("lastAttempt", {}).get("errors", {}).get("errors", [])
        reasons = [one_line(f"{error.get('code')}: {error.get('message')}") for error in errors]
        for reason in reasons:
            if tools.is_lasting(reason):
                return State(state.name, Phase.REFUSED, reason)
        return state._replace(reason=next(iter(reasons), ""))


def group_state(description: dict[str, Any]) -> State:
    """A group has no state of its own, so this takes that of its slice or of its machines."""
    status = description["status"]
    machines = status.get("currentInstanceStatuses", {})
    size = description.get("targetSize", 0)
    if size == 0:  # Its machines have reached their time limit.
        return State("EMPTY", Phase.LOST)
    if any(topology.get("state") == "FAILED" for topology in status.get("appliedAcceleratorTopologies", [])):
        return State("FAILED", Phase.LOST)
    if machines.get("running") == size:
        return State("RUNNING", Phase.RUNNING)
    if any(machines.get(name) for name in ("running", "staging", "provisioning", "repairing", "stopping")):
        return State("STAGING", Phase.CHANGING)
    return State("PENDING", Phase.WAITING)
