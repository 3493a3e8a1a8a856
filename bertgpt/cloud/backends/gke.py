"""The GKE route: a Kubernetes JobSet, which restarts the hosts itself."""

import dataclasses
import re
from typing import Any

import yaml

from bertgpt.cloud import host
from bertgpt.cloud.backends.backend import CHIPS_PER_HOST, Backend, Phase, State
from bertgpt.cloud.tools import Command, CommandFailed, call
from bertgpt.utils.errors import require

WORKDIR_ANNOTATION = "bertgpt/workdir"
_GKE_LABEL = "cloud.google.com/"
_PORTS = (8471, 8080, 8482)  # The TPU runtime's, and JAX's.


class Gke(Backend):
    via = "gke"
    title = "--via gke"
    options = ("flex_start", "reservation", "labels", "queue", "no_install")

    @property
    def recovers_unwatched(self) -> bool:
        return True

    def files(self) -> dict[str, str]:
        return {"jobset.yaml": _as_yaml(self._jobset())}

    def start_commands(self) -> list[Command]:
        require(
            self.slices == 1 or self._hosts_per_slice > 1,
            f"GKE cannot join slices of one host, such as {self.on}: use one larger slice, or --via queued",
        )
        return [self._kubectl("create", "--filename=jobset.yaml")]

    def describe_command(self) -> Command:
        return self._kubectl("get", "jobset", self.name, "--output=json")

    def delete_commands(self) -> list[Command]:
        return [self._kubectl("delete", "jobset", self.name, "--cascade=foreground", "--ignore-not-found")]

    def parse_state(self, description: dict[str, Any]) -> State:
        return jobset_state(description)

    def adapted(self) -> "Gke":
        """The host's network is faster, but a pod on it acts as its node and not as its own account."""
        in_context = dataclasses.replace(self, context=call(["kubectl", "config", "current-context"]).strip())
        on_host_network = dataclasses.replace(in_context, host_network=True)
        if self.service_account or on_host_network._is_refused_host_network():
            return in_context
        return on_host_network

    def _is_refused_host_network(self) -> bool:
        """Autopilot would accept the JobSet, and then refuse its Jobs. So this asks about a Job."""
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": self.name}, "spec": self._job_spec()}
        try:
            call(self._kubectl("create", "--dry-run=server", "--filename=job.yaml"), {"job.yaml": _as_yaml(job)})
        except CommandFailed as error:
            return bool(re.search("autogke|hostNetwork", str(error)))
        return False

    def _kubectl(self, *words: str) -> Command:
        command = ["kubectl", *words]
        if self.context:
            command.append(f"--context={self.context}")
        return command

    @property
    def _hosts_per_slice(self) -> int:
        return max(1, self.hardware.chips // CHIPS_PER_HOST)

    def _jobset(self) -> dict[str, Any]:
        # A Job tells the JobSet which of its own failure rules it met only in its message.
        rules = [
            {
                "name": "final",
                "action": "FailJobSet",
                "onJobFailureReasons": ["PodFailurePolicy"],
                "onJobFailureMessagePatterns": [f"exit code ({'|'.join(map(str, host.FINAL_FAILURES))}) "],
            },
            {"name": "deadline", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]},
            {
                "name": "preempted",
                "action": "RestartJobSetAndIgnoreMaxRestarts",
                "onJobFailureReasons": ["PodFailurePolicy"],
            },
        ]
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": self._metadata(),
            "spec": {
                "failurePolicy": {
                    "maxRestarts": self.max_restarts,
                    "restartStrategy": "BlockingRecreate",
                    "rules": rules,
                },
                "replicatedJobs": [{"name": "slice", "replicas": self.slices, "template": {"spec": self._job_spec()}}],
            },
        }

    def _metadata(self) -> dict[str, Any]:
        labels = self.all_labels
        annotations = {WORKDIR_ANNOTATION: self.workdir}
        if self._hosts_per_slice > 1:  # Such a slice is a whole node pool. One-host slices share theirs.
            annotations["alpha.jobset.sigs.k8s.io/exclusive-topology"] = f"{_GKE_LABEL}gke-nodepool"
        if self.queue:
            labels["kueue.x-k8s.io/queue-name"] = self.queue
        if self.queue and self.deadline:
            labels["kueue.x-k8s.io/max-exec-time-seconds"] = str(self.seconds_left)
        if self.queue and self.flex_start:
            annotations["provreq.kueue.x-k8s.io/maxRunDurationSeconds"] = str(self.seconds_left)
        return {"name": self.name, "labels": labels, "annotations": annotations}

    def _job_spec(self) -> dict[str, Any]:
        """The Kubernetes Job of one slice, with a pod for each host."""
        exit_codes = sorted([*host.FINAL_FAILURES, host.INTERRUPTED])
        rules = [
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": exit_codes}},
            {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        ]
        job = {
            "completionMode": "Indexed",
            "parallelism": self._hosts_per_slice,
            "completions": self._hosts_per_slice,
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": rules},
            "template": {"metadata": {"labels": self.all_labels}, "spec": self._pod_spec()},
        }
        if self.deadline:  # Its clock starts again at each restart. The hosts' does not.
            job["activeDeadlineSeconds"] = self.seconds_left
        return job

    def _pod_spec(self) -> dict[str, Any]:
        script = self.script(restarts=None).replace("$", "$$")  # Kubernetes expands $(X).
        container = {
            "name": "train",
            "image": self.image,
            "command": ["bash", "-c", script],
            "ports": [{"containerPort": port} for port in _PORTS],
            "resources": {"limits": {"google.com/tpu": self.hardware.chips // self._hosts_per_slice}},
        }
        pod: dict[str, Any] = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 300,
            "nodeSelector": self._node_selector(),
            "containers": [container],
        }
        if self.service_account:
            account_name, _, _domain = self.service_account.partition("@")
            pod["serviceAccountName"] = account_name
        if self.queue and self.flex_start:  # Nodes of queued provisioning carry this taint.
            pod["tolerations"] = [{"key": f"{_GKE_LABEL}gke-queued", "operator": "Exists", "effect": "NoSchedule"}]
        if self.host_network:
            pod |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
        return pod

    def _node_selector(self) -> dict[str, str]:
        tpu = self.hardware
        labels = {"gke-tpu-accelerator": tpu.chip.gke_name, "gke-tpu-topology": tpu.shape}
        if self.spot:
            labels["gke-spot"] = "true"
        if self.flex_start:
            labels["gke-flex-start"] = "true"
        if self.reservation:
            labels |= {"reservation-name": self.reservation, "reservation-affinity": "specific"}
        if tpu.generation == "tpu7x" and self._hosts_per_slice > 1:
            labels["placement-policy-name"] = f"{tpu.generation}-{tpu.size}-{tpu.shape}-placement-policy"
        return {_GKE_LABEL + name: value for name, value in labels.items()}


def jobset_state(description: dict[str, Any]) -> State:
    status = description.get("status", {})
    if status.get("terminalState"):
        return State(status["terminalState"], Phase.ENDED)
    if description.get("spec", {}).get("suspend"):  # Kueue has not admitted it.
        return State("Suspended", Phase.WAITING)
    has_pods = any(job.get("ready") for job in status.get("replicatedJobsStatus", []))
    return State("Active", Phase.RUNNING if has_pods else Phase.WAITING)


def _as_yaml(manifest: dict[str, Any]) -> str:
    return yaml.dump(manifest, Dumper=_BlockScalarDumper, sort_keys=False)


class _BlockScalarDumper(yaml.SafeDumper):
    """Writes a string of several lines as a block, so that the script stays readable."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
