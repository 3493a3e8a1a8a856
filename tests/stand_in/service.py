"""Answers gcloud, kubectl and curl, and keeps the resources. It opens no connection but to the storage emulator."""

import contextlib
import json
import os
import socketserver
import threading
import time
import traceback
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from stand_in import machines
from stand_in.resources import Group, JobSet, Policy, Queued, Resource, Template

TOKEN = "ya29.c.stand-in_token"
ACCOUNT = "123-compute@developer.gserviceaccount.com"


class Refusal(Exception):
    """What the tool prints before it exits with status 1."""


class Cloud:
    def __init__(self, root):
        self.root = root
        self.resources = {}  # By kind and name.
        self.calls = []  # Those that change something.
        self.command_lines = []
        self.boots = 0
        self.faults = []  # The stand-in's own.

        # What a test may set.
        self.hosts = 1
        self.zones = {}  # "free" by default, or "full", "no quota" or "unknown".
        self.denied = set()  # The permissions that the hosts' account lacks.
        self.can_troubleshoot = True
        self.secrets = {}
        self.has_private_access = False
        self.is_autopilot = False
        self.open_queues = set()
        self.delete_setbacks = []  # What becomes of the hosts' first requests to delete.
        self.has_broken_gcloud = False  # On the hosts.

        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._ahead = 0
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._handle)
        self._server.daemon_threads = True
        machines.install_programs(root / "bin", self._server.server_address[1])
        self.set_fault("")
        self.move_clock(0)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=self._keep_time, daemon=True).start()

    def close(self):
        with self._lock:
            self._closed.set()
            for resource in self.resources.values():
                resource.power_off()
        self._server.shutdown()
        self._server.server_close()
        assert not self.faults, self.faults[0]

    def now(self):
        return time.time() + self._ahead

    def move_clock(self, seconds):
        self._ahead += round(seconds)
        self._write("clock", str(self._ahead))

    def set_fault(self, fault):
        """The hosts' installers and `faults.py` read it."""
        self._write("fault", fault)

    def _write(self, name, text):
        (self.root / "draft").write_text(text)
        (self.root / "draft").replace(self.root / name)

    @property
    def billed(self):
        with self._lock:
            return [resource.name for resource in self.resources.values() if resource.hosts]

    def preempt(self):
        with self._lock:
            self.calls.append("preempt")
            for resource in self.resources.values():
                if resource.hosts:
                    resource.preempt()

    def host_log(self):
        return "".join(log.read_text() for log in sorted(self.root.glob("disk-*/.bertgpt/*/log")))

    def _keep_time(self):
        while not self._closed.wait(0.1):
            with self._lock, self._noting_faults():
                for resource in self.resources.values():
                    if not self._closed.is_set():
                        resource.tick()

    @contextlib.contextmanager
    def _noting_faults(self):
        try:
            yield
        except Exception:
            self.faults.append(traceback.format_exc())

    def _handle(self, connection, *_):
        with contextlib.suppress(OSError, ValueError), connection.makefile("rw") as stream:  # A host may be killed.
            request = json.loads(stream.readline())
            self.command_lines.append([request["tool"], *request["arguments"]])
            answer = {"out": "", "error": "the stand-in failed"}
            with self._noting_faults():
                try:
                    out = self._answer(request)
                    answer = {"out": out if isinstance(out, str) else json.dumps(out), "error": None}
                except Refusal as refusal:
                    answer["error"] = str(refusal)
            print(json.dumps(answer), file=stream, flush=True)

    def _answer(self, request):
        arguments = request["arguments"]
        words = [word for word in arguments if not word.startswith("--") and word != "alpha"]
        flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("--"))
        cwd = Path(request["cwd"])
        if request["tool"] == "gcloud" and request["host"]:
            return self._on_host(words, flags, cwd)
        with self._lock:
            if request["tool"] == "curl":
                return self._curl(arguments, request["stdin"].strip())
            if request["tool"] == "kubectl":
                return self._kubectl(words, flags, cwd)
            if "metadata-from-file" in flags:
                flags["script"] = (cwd / flags["metadata-from-file"].removeprefix("startup-script=")).read_text()
            return self._gcloud(words, flags)

    def _on_host(self, words, flags, cwd):
        if self.has_broken_gcloud:
            raise Refusal("ERROR: gcloud failed to load")
        if words[:3] == ["secrets", "versions", "access"]:
            self._require("secretmanager.versions.access")
            return self.secrets[flags["secret"]] + "\n"
        assert words[:2] == ["storage", "cp"], "the v5e image's gcloud is old"
        source, target = words[2:]
        server = os.environ["STORAGE_EMULATOR_HOST"]
        bucket, name = (source if source.startswith("gs://") else target).removeprefix("gs://").split("/", 1)
        name = urllib.parse.quote(name, safe="")
        try:
            if source.startswith("gs://"):
                content = urllib.request.urlopen(f"{server}/download/storage/v1/b/{bucket}/o/{name}?alt=media").read()
                (cwd / (source.rpartition("/")[2] if target == "." else target)).write_bytes(content)
            else:
                self._require("storage.objects.create")
                address = f"{server}/upload/storage/v1/b/{bucket}/o?uploadType=media&name={name}"
                content = (cwd / source).read_bytes()
                urllib.request.urlopen(urllib.request.Request(address, content, {"Content-Type": "text/plain"}))
        except OSError as error:
            raise Refusal(f"ERROR: (gcloud.storage.cp) {error}") from None
        return ""

    def _require(self, permission):
        if permission in self.denied:
            raise Refusal(f"ERROR: PERMISSION_DENIED: Permission '{permission}' denied")

    def _gcloud(self, words, flags):
        if self.zones.get(flags.get("zone")) == "unknown":
            raise Refusal(f"ERROR: PERMISSION_DENIED: Location {flags['zone']} is not found or access is unauthorized.")
        match words:
            case ["policy-intelligence", *_]:
                if not self.can_troubleshoot:
                    raise Refusal("ERROR: Policy Troubleshooter API has not been used in project my-project")
                allowed = "NOT_GRANTED" if flags["permission"] in self.denied else "GRANTED"
                explanation = {"allowAccessState": f"ALLOW_ACCESS_STATE_{allowed}"}
                return {"overallAccessState": "UNKNOWN_INFO", "allowPolicyExplanation": explanation}
            case ["secrets", "describe", name]:
                if name not in self.secrets:
                    raise Refusal(f"ERROR: NOT_FOUND: Secret [projects/123/secrets/{name}] not found.")
                return f"projects/123/secrets/{name}\n"
            case ["compute", "project-info", "describe"]:
                return f"{ACCOUNT}\n"
            case ["compute", "networks", "subnets", "describe", _]:
                return f"{self.has_private_access}\n"
            case ["compute", "tpus", "tpu-vm", "describe", _]:
                return {"state": "READY"}
            case ["compute", "tpus", "tpu-vm", "ssh", name]:
                self.calls.append("ssh")
                own_tpu = self.resources.setdefault(("own", name), Resource(self, name))
                own_tpu.power_off()
                own_tpu.boot("bash", "-c", flags["command"].replace("setsid ", ""))  # So that `close` can end it.
                return ""
            case ["compute", "tpus", "queued-resources", action, *name]:
                return self._manage(Queued, action, name, flags)
            case ["compute", "instance-groups", "managed", action, *name]:
                return self._manage(Group, action, name, flags)
            case ["compute", "instance-templates", action, *name]:
                return self._manage(Template, action, name, flags)
            case ["compute", "resource-policies", action, *name]:
                return self._manage(Policy, action, name[-1:], flags)
        raise AssertionError(words)

    def _manage(self, kind, action, name, flags):
        if action == "list":
            return [resource.describe() for resource in self.resources.values() if resource.kind == kind.kind]
        key = (kind.kind, *name)
        is_tpu = kind in (Queued, Group)
        if action == "create":
            assert key not in self.resources, f"{key} already exists, or would be billed twice"
            self.resources[key] = resource = kind(self, *name, flags.get("zone"), flags)
            if kind is Group and resource.template.get("provisioning-model") == "SPOT":
                assert resource.template["instance-termination-action"] == "STOP"
                assert not {"termination-time", "max-run-duration"} & resource.template.keys()
            self.calls += [f"create in {resource.zone}"] if is_tpu else []
            return ""
        resource = self.resources.get(key)
        if resource is None or resource.zone != flags.get("zone"):
            raise Refusal("ERROR: NOT_FOUND" if kind is Queued else f"ERROR: The resource '{name[0]}' was not found")
        if action != "delete":
            return resource.instances() if action == "list-instances" else resource.describe()
        if not is_tpu and ("group", *name) in self.resources:
            raise Refusal(f"ERROR: The resource '{name[0]}' is already being used")
        self.calls += ["delete by laptop"] if is_tpu else []
        self.resources.pop(key).power_off()
        return ""

    def _kubectl(self, words, flags, cwd):
        match words:
            case ["config", "current-context"]:
                return "my-cluster\n"
            case ["create"]:
                manifest = yaml.safe_load((cwd / flags["filename"]).read_text())
                if manifest["kind"] == "Job":
                    assert flags["dry-run"] == "server"
                    if self.is_autopilot and manifest["spec"]["template"]["spec"].get("hostNetwork"):
                        raise Refusal("Error from server (GKE Warden): denied by autogke-disallow-hostnamespaces")
                    return ""
                name = manifest["metadata"]["name"]
                assert ("jobset", name) not in self.resources
                self.calls.append("create in the cluster")
                self.resources["jobset", name] = JobSet(self, name, flags=manifest)
                return ""
            case ["get", "jobsets"]:
                return {"items": self._manage(JobSet, "list", [], flags)}
            case [action, "jobset", name]:
                if ("jobset", name) not in self.resources:
                    raise Refusal(f'Error from server (NotFound): jobsets.jobset.x-k8s.io "{name}" not found')
                if action == "get":
                    return self.resources["jobset", name].describe()
                self.calls.append("delete by laptop")
                self.resources.pop(("jobset", name)).power_off()
                return ""
        raise AssertionError(words)

    def _curl(self, arguments, header):
        """The metadata server's answer, or an API's."""
        url = arguments[-1]
        metadata = f"http://{os.environ['GCE_METADATA_HOST']}/computeMetadata/v1"
        if url == f"{metadata}/instance/service-accounts/default/token":
            assert "Metadata-Flavor: Google" in arguments
            return json.dumps({"access_token": TOKEN, "expires_in": 3599}, separators=(",", ":"))
        assert "DELETE" in arguments and header == f"Authorization: Bearer {TOKEN}"
        code, body = self._delete(url)
        return body + arguments[arguments.index("--write-out") + 1].replace("%{http_code}", str(code))

    def _delete(self, url):
        def error(code, message):
            return code, json.dumps({"error": {"code": code, "message": message}}, indent=2)

        if not self.billed:  # The request was waiting for the lock while its host was powered off.
            raise Refusal("curl: (56) Connection reset")
        self.calls.append("delete by host")
        path = url.removeprefix("https://tpu.googleapis.com/v2/").removeprefix(
            "https://compute.googleapis.com/compute/v1/"
        )
        answers = {
            "forbidden": error(403, f"Permission denied on '{path}'"),
            "busy": error(400, "The resource is PROVISIONING"),
            "no project": error(404, "Resource 'projects/my-project' was not found"),
            "no page": (404, f"<p>The requested URL <code>/{path}</code> was not found on this server."),
            "fails later": (200, json.dumps({"name": "operations/operation-1", "done": False})),
            "gone": error(404, f"Resource '{path}' was not found"),
        }
        if self.delete_setbacks:
            setback = self.delete_setbacks.pop(0)
            if setback == "unreachable":
                raise Refusal("curl: (28) Connection timed out")
            return answers[setback]
        if self.denied & {"tpu.nodes.delete", "compute.instanceGroupManagers.delete"}:
            return answers["forbidden"]
        for key, resource in list(self.resources.items()):
            paths = {"queued": "{}?force=true", "group": "{}"}  # Without `force`, a live TPU is not deleted.
            if resource.kind in paths and paths[resource.kind].format(resource.path) == path:
                self.resources.pop(key).power_off()
        return answers["gone"]
