"""Asks Google Cloud, before a TPU is created, whether its hosts will be able to save their work and to release it."""

import dataclasses
import json
import shlex
from typing import NamedTuple

from bertgpt.cloud import host
from bertgpt.cloud.backends import Backend
from bertgpt.cloud.tools import CommandFailed, call
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, require

_OBJECT_ACTIONS = ("create", "delete", "get", "list")


class _Need(NamedTuple):
    resource: str  # Its full name.
    permission: str
    grant: list[str]  # The gcloud command that adds a role on the resource.
    role: str


def check(backend: Backend) -> None:
    """Refuses a launch whose hosts are sure to lack something. What cannot be found out gets a warning."""
    secrets = {_find_secret(backend, reference) for reference in backend.secrets.values()}
    if backend.internal_ips:
        for zone in backend.all_zones:
            _check_private_access(dataclasses.replace(backend, zone=zone))
    if not backend.delete_permission:  # A pod or the user's own TPU, whose identity is not ours to know.
        return

    unknown = "cannot confirm that the hosts may write to the bucket and release their TPU, so keep `launch` running"
    try:
        account = backend.service_account or _default_account(backend)
        answers = {need.permission: _require_access(backend, account, need) for need in _needs(backend, secrets)}
    except CommandFailed as error:
        console.warn(f"{unknown} ({error})")
        return
    if unconfirmed := [permission for permission, is_granted in answers.items() if not is_granted]:
        console.warn(f"{unknown} (you may not read the policies that decide {', '.join(unconfirmed)})")


def _needs(backend: Backend, secrets: set[str | None]) -> list[_Need]:
    bucket, _, _folder = backend.workdir.removeprefix("gs://").partition("/")
    project = f"//cloudresourcemanager.googleapis.com/projects/{backend.project}"
    on_project = ["projects", "add-iam-policy-binding", backend.project]
    needs = [_Need(project, str(backend.delete_permission), on_project, backend.delete_role)]

    on_bucket = ["storage", "buckets", "add-iam-policy-binding", f"gs://{bucket}"]
    for action in _OBJECT_ACTIONS:
        resource = f"//storage.googleapis.com/projects/_/buckets/{bucket}"
        needs.append(_Need(resource, f"storage.objects.{action}", on_bucket, "roles/storage.admin"))
    for secret in sorted(filter(None, secrets)):
        on_secret = ["secrets", "add-iam-policy-binding", secret]
        role = "roles/secretmanager.secretAccessor"
        needs.append(
            _Need(f"//secretmanager.googleapis.com/{secret}", "secretmanager.versions.access", on_secret, role)
        )
    return needs


def _require_access(backend: Backend, account: str, need: _Need) -> bool:
    """Refuses a permission that is missing. Returns whether it is known to be granted."""
    question = [need.resource, f"--principal-email={account}", f"--permission={need.permission}", "--format=json"]
    answer = json.loads(call(backend.gcloud("policy-intelligence", "troubleshoot-policy", "iam", *question)))
    overall = answer.get("overallAccessState")
    # Only an organisation's reviewers see its deny policies, so for most users the overall answer is unknown.
    allowed = answer.get("allowPolicyExplanation", {}).get("allowAccessState")
    if overall == "CANNOT_ACCESS" or allowed == "ALLOW_ACCESS_STATE_NOT_GRANTED":
        grant = shlex.join(["gcloud", *need.grant, f"--member=serviceAccount:{account}", f"--role={need.role}"])
        raise UserError(f"{account} lacks {need.permission}: run `{grant}`. --no-permission-check launches without it")
    return overall == "CAN_ACCESS" or allowed == "ALLOW_ACCESS_STATE_GRANTED"


def _default_account(backend: Backend) -> str:
    return call(backend.gcloud("compute", "project-info", "describe", "--format=value(defaultServiceAccount)")).strip()


def _find_secret(backend: Backend, reference: str) -> str | None:
    """The secret's full name, or None if the user may not see it. Its value is never read here."""
    secret = host.SECRET.fullmatch(reference)
    assert secret
    owner = dataclasses.replace(backend, project=secret["project"]) if secret["project"] else backend
    try:
        return call(owner.gcloud("secrets", "describe", secret["name"], "--format=value(name)")).strip()
    except CommandFailed as error:
        variable = next(name for name, value in backend.secrets.items() if value == reference)
        require(not error.is_not_found, f"--secret {variable}: the project {owner.project} has no secret of that name")
        enable = shlex.join(owner.gcloud("services", "enable", "secretmanager.googleapis.com"))
        require(not error.is_disabled, f"--secret needs Secret Manager: run `{enable}`")
        console.warn(f"cannot confirm that the secret for {variable} exists")
        return None


def _check_private_access(backend: Backend) -> None:
    """Without it, a host with no external address could reach neither the bucket nor the API that releases it."""
    subnet = backend.subnetwork or (backend.network or "default").rpartition("/")[2]
    subnets = ["compute", "networks", "subnets"]
    region = f"--region={backend.region}"
    answer = call(backend.gcloud(*subnets, "describe", subnet, region, "--format=value(privateIpGoogleAccess)"))
    enable = shlex.join(backend.gcloud(*subnets, "update", subnet, region, "--enable-private-ip-google-access"))
    require(answer.strip() == "True", f"with --internal-ips, the hosts could not reach Google's APIs: run `{enable}`")
