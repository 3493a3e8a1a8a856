"""Finds everything that launches have left in a project, whichever machine or bucket they came from."""

import json
import re
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

from bertgpt.cloud.backends import compute, gke, tpu_api
from bertgpt.cloud.backends.backend import PREFIX, Phase, State
from bertgpt.cloud.tools import Command, CommandFailed, call

# Nothing can exist behind an API that is off, or in a cluster without JobSet.
_NOTHING_THERE = re.compile(r"SERVICE_DISABLED|has not been used in project|doesn't have a resource type")
_BILLING = {
    Phase.RUNNING: "yes",
    Phase.CHANGING: "yes",
    Phase.WAITING: "once it gets a TPU",
    Phase.LOST: "no, but it holds quota",
    Phase.REFUSED: "no, but it holds quota",
    Phase.ENDED: "no",
}


class Resource(NamedTuple):
    name: str
    kind: str
    place: str | None  # Its zone, region or namespace.
    state: str | None
    billing: str
    created: str | None
    workdir: str | None  # None for a launch by a version that did not record it.


class Inventory(NamedTuple):
    resources: list[Resource]
    unchecked: list[str]
    """Why a kind of resource could not be listed."""
    context: str | None
    """The kubectl context whose JobSets are among them."""


def commands(project: str | None) -> dict[str, Command]:
    """The gcloud command that lists each kind of resource. With no project, gcloud takes its own."""
    listings = {
        "queued resource": ["tpus", "queued-resources", "list", "--zone=-"],
        "instance group": ["instance-groups", "managed", "list"],
        "instance template": ["instance-templates", "list"],
        "workload policy": ["resource-policies", "list"],
    }
    flags = ["--format=json", "--quiet"]
    if project:
        flags.append(f"--project={project}")
    return {kind: ["gcloud", "compute", *words, *flags] for kind, words in listings.items()}


def take(project: str | None) -> Inventory:
    listings = commands(project)
    context = _kubectl_context()
    if context:
        listings["JobSet"] = ["kubectl", "get", "jobsets", "--all-namespaces", "--output=json"]
    resources: list[Resource] = []
    unchecked = []
    for kind, command in listings.items():
        try:
            resources += _parse(kind, json.loads(call(command)))
        except CommandFailed as error:
            if not _NOTHING_THERE.search(str(error)):
                unchecked.append(f"each {kind}: {error}")
    return Inventory([resource for resource in resources if resource.name.startswith(PREFIX)], unchecked, context)


def _kubectl_context() -> str | None:
    if not shutil.which("kubectl"):
        return None
    try:
        return call(["kubectl", "config", "current-context"]).strip()
    except CommandFailed:  # None is set.
        return None


def _parse(kind: str, listing: Any) -> Iterator[Resource]:
    if kind == "JobSet":
        yield from map(_jobset, listing["items"])
    elif kind == "queued resource":
        yield from map(_queued_resource, listing)
    else:
        yield from (_compute_resource(kind, description) for description in listing)


def _queued_resource(description: dict[str, Any]) -> Resource:
    _, _project, _, zone, _, name = description["name"].split("/")
    state = tpu_api.queued_state(description)
    nodes = description.get("tpu", {}).get("nodeSpec") or [{}]
    workdir = nodes[0].get("node", {}).get("description")
    return Resource(name, "queued resource", zone, state.name, _billing(state), description.get("createTime"), workdir)


def _compute_resource(kind: str, description: dict[str, Any]) -> Resource:
    place = (description.get("zone") or description.get("region") or "global").rpartition("/")[2]
    created = description.get("creationTimestamp")
    resource = Resource(description["name"], kind, place, None, "no", created, description.get("description") or None)
    if kind != "instance group":
        return resource
    state = compute.group_state(description)
    billing = {"FAILED": "for its disks", "EMPTY": "no"}.get(state.name, _billing(state))
    if description["status"].get("currentInstanceStatuses", {}).get("running"):  # Even in a slice that has failed.
        billing = "yes"
    return resource._replace(state=state.name, billing=billing)


def _jobset(description: dict[str, Any]) -> Resource:
    metadata = description["metadata"]
    state = gke.jobset_state(description)
    workdir = metadata.get("annotations", {}).get(gke.WORKDIR_ANNOTATION)
    created = metadata.get("creationTimestamp")
    return Resource(
        metadata["name"], "JobSet", metadata.get("namespace"), state.name, _billing(state), created, workdir
    )


def _billing(state: State) -> str:
    return _BILLING[state.phase]
