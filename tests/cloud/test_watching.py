"""What the laptop and the host script do about the service itself. No job is trained here."""

import json
import shlex
import time
from unittest import mock

import pytest
from helpers import flags, slow
from stand_in.service import ACCOUNT

from bertgpt.cloud import host, launch, startup, watcher
from bertgpt.utils import storage

VM_ROUTES = ["queued", "compute"]


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture
def command(bucket, monkeypatch):
    monkeypatch.setattr(host, "PAUSE_SECONDS", 0.1)
    where = "--on=v6e-4", "--zone=us-east5-a", "--project=my-project"
    return "launch", "--config=gpt", *where, "--no-plan", f"--workdir={bucket}"


@pytest.fixture
def unwatched(cli, cloud, command):
    def run(*options):
        with mock.patch.object(watcher, "watch", side_effect=KeyboardInterrupt):
            return cli(*command, *options, status=0 if "--via=gke" in options else 75)

    return run


@pytest.fixture
def idle_hosts(monkeypatch):
    """Hosts that do nothing at all, so that only the service and the laptop act."""
    monkeypatch.setattr(startup, "script", lambda *_: "sleep 1000000")


@pytest.mark.parametrize("via", VM_ROUTES)
def test_a_host_releases_its_tpu_without_gcloud(cloud, unwatched, via):
    cloud.has_broken_gcloud = True
    unwatched(f"--via={via}")
    until(lambda: cloud.boots and not cloud.billed)
    assert cloud.calls == ["create in us-east5-a", "delete by host"]


@pytest.mark.slow
def test_a_host_asks_until_its_tpu_is_gone_and_never_shows_its_token(cli, cloud, bucket, unwatched):
    cloud.delete_setbacks = ["forbidden", "busy", "unreachable", "no project", "no page", "fails later"]
    cloud.set_fault("a failed install")
    unwatched()
    until(lambda: cloud.boots and not cloud.billed)
    assert cloud.calls.count("delete by host") == 7
    logs = cli("launch", "logs", bucket).out
    assert logs.count("roles/tpu.admin") == 1
    assert "PROVISIONING" in logs and "timed out" in logs
    assert "ya29" not in cloud.host_log() + str(cloud.command_lines)


@pytest.mark.slow
def test_a_host_stops_asking_once_its_tpu_is_not_found(cloud, unwatched):
    cloud.delete_setbacks = ["gone"]
    cloud.set_fault("a failed install")
    unwatched()
    until(lambda: "The TPU is released." in cloud.host_log())
    time.sleep(5 * host.PAUSE_SECONDS)
    assert cloud.calls == ["create in us-east5-a", "delete by host"]


@pytest.mark.slow
def test_a_machine_that_boots_after_the_end_only_releases_itself(cloud, unwatched, bucket):
    cloud.zones["us-east5-a"] = "full"
    unwatched("--via=compute", "--spot")
    launch.end(launch.find(bucket), host.FINISHED)
    cloud.zones.clear()
    until(lambda: cloud.boots and not cloud.billed)
    assert "ended with status 0" in cloud.host_log() and not list(cloud.root.glob("disk-*/.bertgpt/*/code"))


@pytest.mark.slow
def test_a_machine_that_boots_after_the_deadline_leaves_the_status_as_it_is(cloud, unwatched, bucket):
    cloud.zones["us-east5-a"] = "full"
    unwatched("--via=compute", "--spot", "--max-hours=1")
    launch.end(launch.find(bucket), host.FINISHED)
    cloud.move_clock(3600)
    cloud.zones.clear()
    until(lambda: cloud.boots and not cloud.billed)
    assert launch.exit_status(launch.find(bucket)) == host.FINISHED


def test_only_one_of_two_watchers_replaces_a_lost_tpu(cloud, unwatched, bucket, idle_hosts, monkeypatch):
    unwatched("--spot")
    until(lambda: cloud.billed)
    first, second = (watcher._Watcher(launch.find(bucket), False) for _ in range(2))
    cloud.preempt()
    request = launch.request

    def request_slowly(*arguments):
        assert [second.poll() for _ in range(6)] == [None] * 6, "no TPU exists now, and that ends nothing"
        return request(*arguments)

    monkeypatch.setattr(launch, "request", request_slowly)
    until(lambda: first.poll() or cloud.calls.count("create in us-east5-a") == 2)
    until(lambda: cloud.billed)
    assert second.poll() is None and cloud.calls.count("create in us-east5-a") == 2


@pytest.mark.slow
def test_a_host_keeps_the_deadline_while_it_installs(cli, cloud, unwatched, bucket):
    cloud.set_fault("a slow install")
    assert "and the hosts enforce it" in unwatched("--via=compute", "--spot", "--max-hours=1").err
    until(lambda: "Downloading" in cloud.host_log())
    cloud.move_clock(3600 - host.SAVE_SECONDS - startup.DELETE_SECONDS)
    until(lambda: not cloud.billed)
    assert launch.exit_status(launch.find(bucket)) == host.EXPIRED


@pytest.mark.slow
def test_a_host_that_is_told_to_stop_and_stays_up_releases_its_tpu(cloud, unwatched):
    cloud.set_fault("a slow install")
    unwatched("--spot")
    until(lambda: "Downloading" in cloud.host_log())
    (resource,) = cloud.resources.values()
    resource.hosts[0].terminate()
    until(lambda: not cloud.billed)
    assert "status 75" in cloud.host_log() and "has not shut down" in cloud.host_log()


@pytest.mark.parametrize("options", ["--flex-start", "--via=compute", "--via=compute --flex-start", "--via=gke"])
def test_the_service_keeps_the_deadline_of_hosts_that_do_nothing(cli, cloud, bucket, unwatched, idle_hosts, options):
    said = unwatched("--max-hours=1", *options.split()).err
    assert ("the service enforce it" in said) == (options == "--via=compute"), "the others' clocks start with the TPU"
    until(lambda: cloud.billed)
    cloud.move_clock(3500)
    time.sleep(0.3)
    assert cloud.billed
    cloud.move_clock(101)
    until(lambda: not cloud.billed)
    assert cli.json("launch", "status", bucket)["job"] == "reached its deadline" and cloud.boots == 1


def test_a_queued_request_is_not_granted_after_the_deadline(cloud, unwatched, idle_hosts):
    cloud.zones["us-east5-a"] = "full"
    unwatched("--max-hours=1")
    cloud.move_clock(3602)
    cloud.zones.clear()
    (request,) = cloud.resources.values()
    until(lambda: request.state != "WAITING_FOR_RESOURCES")
    assert not cloud.boots


def test_the_watcher_keeps_the_deadline_too(cli, cloud, command, idle_hosts):
    cloud.move_clock(3602)
    cloud.zones["us-east5-a"] = "full"
    assert "reached its deadline" in cli(*command, "--via=compute", "--spot", "--max-hours=1", status=1).err
    assert not cloud.resources


@pytest.mark.parametrize("via", VM_ROUTES)
def test_a_request_that_failed_for_good_is_not_repeated(cli, cloud, command, via):
    cloud.zones["us-east5-a"] = "no quota"
    assert "Quota" in cli(*command, f"--via={via}", status=1).err.splitlines()[-1]
    assert cloud.calls == ["create in us-east5-a", "delete by laptop"] and not cloud.resources


@pytest.mark.parametrize("via", ["queued", slow("compute")])
def test_zones_are_tried_in_turn(cli, cloud, command, bucket, idle_hosts, monkeypatch, via):
    monkeypatch.setattr(watcher, "WAITING_POLLS", 3)
    monkeypatch.setattr(watcher, "SILENT_POLLS", 2)
    cloud.zones = {"us-east5-z": "unknown", "us-east5-a": "no quota", "us-east5-b": "full"}
    said = cli(*command, f"--via={via}", "--zone=us-east5-z,us-east5-a,us-east5-b,us-east5-c", status=1).err
    assert "no log" in said and cloud.boots == 1 and not cloud.resources
    assert cloud.calls[::2] == ["create in us-east5-a", "create in us-east5-b", "create in us-east5-c"]
    assert cli.json("launch", "status", bucket)["zone"] == "us-east5-c"


@pytest.mark.parametrize("via", VM_ROUTES)
def test_a_wrong_zone_leaves_nothing_and_does_not_block_the_workdir(cli, cloud, command, unwatched, idle_hosts, via):
    cloud.zones["us-east5-z"] = "unknown"
    assert "us-east5-z is not found" in cli.refusal(*command, f"--via={via}", "--zone=us-east5-z")
    assert not cloud.resources
    unwatched(f"--via={via}")
    until(lambda: cloud.billed)


def test_preemptions_without_progress_are_given_up(cli, cloud, command, monkeypatch):
    monkeypatch.setattr("stand_in.resources.Queued.boot", lambda resource, *_: resource.preempt())
    assert "lost 2 times in a row" in cli(*command, "--max-restarts=1", status=1).err
    assert cloud.calls.count("create in us-east5-a") == 2 and not cloud.resources


@pytest.mark.slow
def test_a_machine_that_is_repaired_again_and_again_gives_up(cloud, unwatched, bucket):
    unwatched("--via=compute", "--spot", "--max-restarts=0")
    until(lambda: storage.names(launch.find(bucket).launch_dir / "boots"))
    cloud.preempt()
    until(lambda: cloud.boots == 2 and not cloud.billed)
    assert "with no new checkpoint" in cloud.host_log() and cloud.calls[-1] == "delete by host"


def test_an_earlier_launchs_watcher_leaves_a_later_ones_tpu_alone(
    cli, cloud, bucket, unwatched, idle_hosts, monkeypatch
):
    monkeypatch.setattr(launch, "STOP_SECONDS", 0)
    unwatched()
    earlier = launch.find(bucket)
    cli("launch", "stop", bucket)
    unwatched()
    with pytest.raises(Exception, match="another launch has taken"):
        watcher.watch([earlier])
    assert cloud.resources


def test_a_finished_runs_tpu_is_released(cli, cloud, command, bucket, unwatched, idle_hosts, monkeypatch):
    unwatched()
    launch.end(launch.find(bucket), host.FINISHED)
    finished = mock.Mock(is_finished=lambda: True)
    monkeypatch.setattr("bertgpt.cloud.workload.of_run", lambda order: finished)
    assert "already finished" in cli(*command).out and not cloud.resources


@pytest.mark.parametrize(
    "via, permission, role",
    [
        ("queued", "tpu.nodes.delete", "roles/tpu.admin"),
        ("compute", "compute.instanceGroupManagers.delete", "roles/compute.instanceAdmin.v1"),
        ("queued", "storage.objects.delete", "roles/storage.admin"),
        ("queued", "secretmanager.versions.access", "roles/secretmanager.secretAccessor"),
    ],
)
def test_a_missing_permission_is_refused_with_its_remedy(cli, cloud, command, via, permission, role):
    cloud.denied = {permission}
    cloud.secrets["hub"] = "a token"
    message = cli.refusal(*command, f"--via={via}", "--secret=HF_TOKEN=hub")
    assert f"{ACCOUNT} lacks {permission}" in message and f"--role={role}" in message and not cloud.calls


@pytest.mark.slow
def test_the_watcher_releases_a_tpu_that_its_hosts_may_not(cli, cloud, command):
    cloud.denied = {"tpu.nodes.delete"}
    cloud.can_troubleshoot = False
    cloud.set_fault("a failed install")
    said = cli(*command, status=1).err
    assert "cannot confirm" in said and "the installation failed. The TPU is released" in said
    assert cloud.calls[-1] == "delete by laptop" and not cloud.resources


def test_a_missing_secret_and_a_closed_subnet_are_refused(cli, cloud, command):
    message = cli.refusal(*command, "--secret=WANDB_API_KEY=0123abcd")
    assert "no secret of that name" in message and "0123abcd" not in message
    assert "subnets update inner" in cli.refusal(*command, "--internal-ips", "--subnetwork=inner")
    assert not cloud.calls


@pytest.mark.parametrize("is_autopilot", [False, True])
def test_pods_take_the_hosts_network_only_where_they_may(cloud, unwatched, idle_hosts, is_autopilot):
    cloud.is_autopilot = is_autopilot
    unwatched("--via=gke")
    until(lambda: cloud.billed)
    (jobset,) = cloud.resources.values()
    assert jobset.pod.get("hostNetwork", False) != is_autopilot


def test_a_jobset_waits_in_its_queue(cli, cloud, bucket, unwatched, idle_hosts):
    unwatched("--via=gke", "--queue=research")
    assert cli.json("launch", "status", bucket)["state"] == "Suspended" and not cloud.billed
    cloud.open_queues.add("research")
    until(lambda: cloud.billed)


@pytest.mark.slow
def test_an_image_of_ones_own_installs_nothing(cloud, unwatched, bucket):
    cloud.set_fault("a failed install")
    unwatched("--via=gke", "--image=us-docker.pkg.dev/my-project/images/jax", "--no-install")
    until(lambda: "Training" in cloud.host_log() or "attention in" in cloud.host_log())
    assert "attention in" in cloud.host_log()  # The kernels are compared first.


def test_list_shows_all_that_is_ours_and_stop_removes_it(cli, cloud, bucket, unwatched, idle_hosts, monkeypatch):
    monkeypatch.setattr(launch, "STOP_SECONDS", 0)
    assert "No launch has left anything" in cli("launch", "list").out
    for via in ("queued", "compute", "gke"):
        unwatched(f"--via={via}", "--on=v6e-16", "--config.batch_size=16", f"--workdir={bucket}/{via}")
    until(lambda: len(cloud.billed) == 3)
    cloud._manage(type(cloud.resources["instance-templates", cloud.billed[1]]), "create", ["not-ours"], {})
    rows = cli.json("launch", "list", "--project=my-project")["results"]
    assert {row["kind"]: row["billing"] for row in rows} == {
        "queued resource": "yes",
        "instance group": "yes",
        "instance template": "no",
        "workload policy": "no",
        "JobSet": "yes",
    }
    for row in rows:
        if row["billing"] == "yes":
            cli("launch", "stop", row["workdir"])
    assert list(cloud.resources) == [("instance-templates", "not-ours")]


def test_list_fails_if_it_could_not_look(cli, cloud):
    cloud.zones["-"] = "unknown"
    output = cli("launch", "list", status=1)
    assert "more may be billing" in output.err and "No launch" not in output.out


def test_a_launch_of_format_1_is_found_and_stopped(cli, cloud, bucket, unwatched, idle_hosts, monkeypatch):
    monkeypatch.setattr(launch, "STOP_SECONDS", 0)
    unwatched()
    path = bucket / ".launch/launch.json"
    record = json.loads(path.read_text())
    fields = "workdir id on zone project slices spot max_restarts service_account tpu image context".split()
    place = {field: record["place"][field] for field in fields}
    old = {"format": 1, "via": "queued", "place": place, "arguments": record["arguments"], "code": "other"}
    storage.write_whole(path, json.dumps(old).encode())
    assert "already launched" in unwatched().err
    assert launch.progress(launch.find(bucket)) == host.Progress(str(bucket))
    assert cli.json("launch", "stop", bucket)["job"] == "stopped" and not cloud.resources


def test_a_share_of_a_sweep_counts_only_its_own_progress(bucket):
    for folder in ("a/seed-1", "a/seed-10"):
        storage.write_whole(bucket / folder / "checkpoints/5/commit_success.txt", b"")
    assert len(host.Progress(str(bucket)).saves()) == 2
    assert host.Progress(str(bucket), ["a/seed-1"]).saves() == [f"{bucket}/a/seed-1/checkpoints/5/commit_success.txt"]


def test_local_text_is_refused_with_the_commands_that_mend_it(cli, cloud, command, bucket, text):
    command = *command, *flags("gpt", text)
    _, mending, advice = cli.refusal(*command).split("`")
    assert not cloud.calls
    for line in mending.split(" && "):
        cli(*shlex.split(line)[1:])
    mended = shlex.split(advice.partition("launch with ")[2])
    assert cli.json("batch", *flags("gpt", text), *mended) == cli.json("batch", *flags("gpt", text))
    assert cli.json(*command, *mended, "--dry-run")["commands"]
    assert "no such file" in cli.refusal(*command, f"--config.data.train={bucket}/missing")
