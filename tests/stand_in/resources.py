"""What each kind of cloud resource does by itself, as time passes and when it is preempted."""

import re
from datetime import datetime

from stand_in import machines

QUOTA = "Quota limit 'TPUV6EPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0"


class Resource:
    kind = ""

    def __init__(self, cloud, name, zone=None, flags=None):
        self.cloud = cloud
        self.name = name
        self.zone = zone
        self.flags = flags or {}
        self.hosts = []  # While it has any, it is billed.
        self.ends_at = None

    def tick(self):
        pass

    def boot(self, *command):
        self.cloud.boots += 1
        self.hosts = machines.boot(self.cloud.root, self.name, command, self.cloud.hosts)

    def power_off(self):
        machines.power_off(self.hosts)
        self.hosts = []

    @property
    def capacity(self):
        return self.cloud.zones.get(self.zone, "free")

    @property
    def is_out_of_time(self):
        return self.ends_at is not None and self.cloud.now() >= self.ends_at


def _time(text):
    return datetime.fromisoformat(text).timestamp() if text else None


def _duration_from_now(cloud, flags):
    return cloud.now() + int(flags["max-run-duration"].removesuffix("s")) if "max-run-duration" in flags else None


class Queued(Resource):
    kind = "queued"
    state = "WAITING_FOR_RESOURCES"
    error = None

    def tick(self):
        if self.state == "WAITING_FOR_RESOURCES":
            valid_until = _time(self.flags.get("valid-until-time"))
            if valid_until and self.cloud.now() > valid_until:
                self.state = "FAILED"
            elif self.capacity == "no quota":
                self.state = "FAILED"
                self.error = {"code": 8, "message": QUOTA}
            elif self.capacity == "free":
                self.state = "ACTIVE"
                self.ends_at = _duration_from_now(self.cloud, self.flags)
                self.boot("bash", "-c", self.flags["script"])
        elif self.state == "ACTIVE" and self.is_out_of_time:
            self.preempt()

    def preempt(self):
        self.state = "SUSPENDED"
        self.power_off()

    @property
    def path(self):
        return f"projects/my-project/locations/{self.zone}/queuedResources/{self.name}"

    def describe(self):
        failure = {"failedData": {"error": self.error}} if self.error else {}
        tpu = {"nodeSpec": [{"node": {"description": self.flags["description"]}}]}
        return {"name": self.path, "state": {"state": self.state, **failure}, "tpu": tpu}


class Template(Resource):
    kind = "instance-templates"

    def describe(self):
        return {"name": self.name, "description": self.flags.get("description", "")}


class Policy(Template):
    kind = "resource-policies"


class Group(Resource):
    """It repairs a lone machine. A slice of several stays FAILED, and an error never ends its wait."""

    kind = "group"
    has_failed = False
    is_empty = False

    @property
    def template(self):
        return self.cloud.resources["instance-templates", self.flags["template"]].flags

    @property
    def is_slice(self):
        return "workload-policy" in self.flags

    def tick(self):
        self.ends_at = self.ends_at or _time(self.template.get("termination-time"))
        if self.is_out_of_time:
            self.is_empty = True
            self.power_off()
        elif not (self.hosts or self.has_failed) and self.capacity == "free":
            self.ends_at = self.ends_at or _duration_from_now(self.cloud, self.template)
            self.boot("bash", "-c", self.template["script"])

    def preempt(self):
        self.has_failed = self.flags.get("default-action-on-vm-failure") == "do-nothing"
        self.power_off()

    @property
    def path(self):
        return f"projects/my-project/zones/{self.zone}/instanceGroupManagers/{self.name}"

    @property
    def errors(self):
        if self.capacity == "no quota":
            return [{"code": "QUOTA_EXCEEDED", "message": "Quota 'TPUS_PER_TPU_FAMILY' exceeded. Limit: 0.0"}]
        return [{"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": "Waiting"}] if self.capacity == "full" else []

    def instances(self):
        return [{"currentAction": "CREATING", "lastAttempt": {"errors": {"errors": self.errors}}}]

    def describe(self):
        size = 0 if self.is_empty else int(self.flags["size"])
        machine_state = "running" if self.hosts else "terminated" if self.has_failed else "pending"
        status = {"currentInstanceStatuses": {machine_state: size}}
        if self.is_slice:
            status["appliedAcceleratorTopologies"] = [{"state": "FAILED" if self.has_failed else "ACTIVE"}]
            status["bulkInstanceOperation"] = {"lastProgressCheck": {"error": {"errors": self.errors}}}
        about = {"name": self.name, "zone": f"zones/{self.zone}", "description": self.flags["description"]}
        return about | {"targetSize": size, "status": status}


class JobSet(Resource):
    """The Job controller's failure rules, then the JobSet's, with Kueue's admission and its limit on time."""

    kind = "jobset"
    terminal_state = None
    restarts = 0

    @property
    def job(self):
        return self.flags["spec"]["replicatedJobs"][0]["template"]["spec"]

    @property
    def pod(self):
        return self.job["template"]["spec"]

    @property
    def is_suspended(self):
        queue = self.flags["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        return bool(queue) and queue not in self.cloud.open_queues

    def tick(self):
        if self.terminal_state or self.is_suspended or (self.cloud.is_autopilot and self.pod.get("hostNetwork")):
            return
        if not self.hosts:
            seconds = self.job.get("activeDeadlineSeconds")
            self.ends_at = seconds and self.cloud.now() + seconds
            self.boot(*(word.replace("$$", "$") for word in self.pod["containers"][0]["command"]))
        codes = [host.poll() for host in self.hosts]
        if failure := next(filter(None, codes), None):
            self._fail_pod(f"failed with exit code {failure}", code=failure)
        elif all(code == 0 for code in codes):
            self._end("Completed")
        elif self.is_out_of_time:
            self._fail_job("DeadlineExceeded", "Job was active longer than specified deadline")

    def preempt(self):
        self._fail_pod("has condition DisruptionTarget", condition="DisruptionTarget")

    def _fail_pod(self, cause, code=None, condition=None):
        for index, rule in enumerate(self.job["podFailurePolicy"]["rules"]):
            conditions = [entry["type"] for entry in rule.get("onPodConditions", [])]
            if code in rule.get("onExitCodes", {}).get("values", []) or condition in conditions:
                return self._fail_job("PodFailurePolicy", f"Pod {cause} matching FailJob rule at index {index}")
        return self._fail_job("BackoffLimitExceeded", "Job has reached the specified backoff limit")

    def _fail_job(self, reason, message):
        self.power_off()
        policy = self.flags["spec"]["failurePolicy"]
        action = "RestartJobSet"
        for rule in policy["rules"]:
            patterns = rule.get("onJobFailureMessagePatterns", [""])
            if reason in rule["onJobFailureReasons"] and any(re.search(pattern, message) for pattern in patterns):
                action = rule["action"]
                break
        if action == "RestartJobSet":
            self.restarts += 1
        if action == "FailJobSet" or self.restarts > policy["maxRestarts"]:
            self._end("Failed")

    def _end(self, state):
        self.terminal_state = state
        self.power_off()

    def describe(self):
        status = {"terminalState": self.terminal_state, "replicatedJobsStatus": [{"ready": int(bool(self.hosts))}]}
        return self.flags | {"spec": self.flags["spec"] | {"suspend": self.is_suspended}, "status": status}
