"""What a launch would run, from `--dry-run`."""

import importlib.metadata
import json
import re
import shlex
import subprocess

import hub_server
import pytest
import yaml

import bertgpt

AWKWARD = 'it\'s $(touch hacked) `touch hacked`; "x" $$ ${HOME}'
BASE = "launch", "--config=gpt:small", "--config.data.train=gs://bucket/web", "--zone=us-east5-a", "--project=p-1"


@pytest.fixture
def dry(cli):
    def run(*options, workdir="gs://bucket/runs/a"):
        return cli.json(*BASE, "--workdir", workdir, "--dry-run", "--no-plan", *options)

    return run


def test_a_dry_run_contacts_nothing(dry, emulator, monkeypatch):
    monkeypatch.setenv("PATH", "")
    before = emulator.read_text()
    dry("--on=v6e-8", "--config=speedrun:d12")  # Its batch size follows from the model.
    found = dry("--on=v5e-32", "--spot", "--config.tokenizer.path=gs://bucket/tokenizer")
    assert emulator.read_text() == before
    assert {"--accelerator-type=v5litepod-32", "--runtime-version=v2-alpha-tpuv5-lite", "--spot"} < set(
        found["commands"][0]
    )
    assert f"jax=={importlib.metadata.version('jax')}" in found["files"]["constraints.txt"].split()
    assert "TPU_SKIP_MDS_QUERY" not in json.dumps(found)


@pytest.mark.parametrize("via", ["--via=queued", "--via=compute", "--via=gke", "--tpu=mine"])
def test_names_and_overrides_stay_data(dry, tmp_path, via):
    workdir = f"gs://bucket/{AWKWARD}"
    found = dry("--on=v6e-8", via, f"--config.data.text={AWKWARD}", f"--env=A={AWKWARD}", workdir=workdir)
    assert f"--config.data.text={AWKWARD}" in json.loads(found["files"]["job.json"])["arguments"]
    if via == "--via=gke":
        job = yaml.safe_load(found["files"]["jobset.yaml"])["spec"]["replicatedJobs"][0]["template"]["spec"]
        script = job["template"]["spec"]["containers"][0]["command"][2]
        assert "$" not in script.replace("$$", "")  # So Kubernetes expands nothing.
        script = script.replace("$$", "$")
    else:
        script = found["files"]["host.sh"]
    subprocess.run(["bash", "-n"], input=script.encode(), check=True)
    settings = script.partition("export HOME")[0] + 'printf %s "${environment[@]}" "$state"'
    printed = subprocess.check_output(["bash", "-c", settings], cwd=tmp_path, text=True)
    assert printed.startswith(f"A={AWKWARD}{workdir}/.launch/")
    assert not list(tmp_path.iterdir())
    if via == "--tpu=mine":
        assert shlex.split(found["commands"][0][7].removeprefix("--command="))[3].startswith(workdir)
        assert "delete" not in json.dumps(found["commands"]) and "release_url=''" in script


@pytest.mark.parametrize(
    "options, message",
    [
        (["--zone=a; b"], "not a valid name"),
        (["--tpu=--force"], "not a valid name"),
        (["--workdir=runs/a"], "must be in a bucket"),
        (["--workdir=gs://bucket/run[1]"], "pattern"),
        (["--config.batch_size=7"], "must be a multiple"),
        (["--on=tpu7x-8"], "--via gke"),
        (["--tpu=mine", "--slices=2"], "one slice"),
        (["--via=compute"], "does not offer v5e-8"),
        (["--via=compute", "--on=v6e-16", "--slices=2"], "cannot join slices"),
        (["--via=gke", "--on=v6e-4", "--slices=2"], "slices of one host"),
        (["--via=gke", "--zone=us-east5-a,us-east5-b"], "a list in --zone cannot go with --via gke"),
        (["--via=gke", "--internal-ips"], "--internal-ips cannot go with"),
        (["--queue=research"], "--queue cannot go with"),
        (["--spot", "--reservation=ours"], "choose one"),
        (["--reservation=projects/p/reservations/ours"], "not a valid name"),
        (["--flex-start"], "needs --max-hours"),
        (["--flex-start", "--max-hours=169"], "to 168"),
        (["--max-hours=0"], "--max-hours must be"),
        (["--max-hours=nan"], "--max-hours must be"),
        (["--env=HF_TOKEN=abc"], "pass --secret HF_TOKEN="),
        (["--env=A B=c"], "variable's name"),
        (["--secret=HF_TOKEN=hf_" + "a" * 34], "not its value"),
        (["--secret=WANDB_API_KEY=" + "0f" * 20], "not its value"),
        (["--env=PIP_INDEX_URL=https://me:pw@example.com/simple"], "pass --secret PIP_INDEX_URL="),
        (["--zone=us-east5"], "not a zone"),
        (["--service-account=trainer"], "an email address"),
        (["--subnetwork=projects/p/regions/us-west1/subnetworks/a"], "not in the region of us-east5-a"),
        (["--reservation=ours/reservationBlocks/one"], "only --via compute"),
        (["--label=Team=a,b=c"], "not a valid label"),
        (["--tpus=2"], "--experiment"),
        (["--config.data.train=corpus/"], "bertgpt prepare"),
        (["--config.init=runs/a@5"], "gcloud storage cp"),
        (["--config.data.train="], "data.train is not set"),
    ],
)
def test_refusals(cli, options, message):
    assert message in cli.refusal(*BASE, "--on=v5e-8", "--workdir=gs://bucket/a", "--dry-run", "--no-plan", *options)


def test_a_jobset_has_a_job_for_each_slice_and_restarts_only_where_that_may_help(dry):
    found = dry(
        "--on=v5p-128",
        "--slices=12",
        "--config.batch_size=768",
        "--via=gke",
        "--spot",
        "--max-restarts=3",
        workdir="gs://bucket/" + "Long_" * 30,
    )
    manifest = yaml.safe_load(found["files"]["jobset.yaml"])
    assert (manifest["apiVersion"], manifest["kind"]) == ("jobset.x-k8s.io/v1alpha2", "JobSet")
    assert "alpha.jobset.sigs.k8s.io/exclusive-topology" in manifest["metadata"]["annotations"]
    assert manifest["spec"].keys() == {"failurePolicy", "replicatedJobs"}
    policy, (replicated,) = manifest["spec"]["failurePolicy"], manifest["spec"]["replicatedJobs"]
    assert policy.keys() == {"maxRestarts", "restartStrategy", "rules"} and policy["maxRestarts"] == 3
    assert replicated.keys() == {"name", "replicas", "template"} and replicated["replicas"] == 12
    job = replicated["template"]["spec"]
    assert (job["parallelism"], job["completions"], job["backoffLimit"]) == (16, 16, 0)
    assert re.fullmatch("[a-z][a-z0-9-]{,62}", f"{manifest['metadata']['name']}-{replicated['name']}-255-1535-abcde")
    pod = job["template"]["spec"]
    assert pod["restartPolicy"] == "Never" and pod["containers"][0]["resources"] == {"limits": {"google.com/tpu": 4}}
    assert [*pod["nodeSelector"].values()] == ["tpu-v5p-slice", "4x4x4", "true"]

    def action(code):
        """For a pod that exits with this, or is evicted, with the Job controller's own messages."""
        codes = job["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
        reason = "PodFailurePolicy" if code in (*codes, "evicted") else "BackoffLimitExceeded"
        cause = "has condition DisruptionTarget" if code == "evicted" else f"failed with exit code {code}"
        for rule in policy["rules"]:
            assert rule.keys() <= {"name", "action", "onJobFailureReasons", "onJobFailureMessagePatterns"}
            patterns = rule.get("onJobFailureMessagePatterns", [""])
            if reason in rule["onJobFailureReasons"] and any(
                re.search(p, f"{cause} matching FailJob") for p in patterns
            ):
                return rule["action"]
        return "RestartJobSet"

    assert {action(code) for code in (2, 76, 77, 78)} == {"FailJobSet"} and action(1) == "RestartJobSet"
    assert action(75) == action("evicted") == "RestartJobSetAndIgnoreMaxRestarts"


def test_a_one_host_slice_shares_its_node_pool_and_kueue_gets_its_labels(dry):
    found = dry("--on=v6e-4", "--via=gke", "--queue=research", "--flex-start", "--max-hours=1")
    metadata = yaml.safe_load(found["files"]["jobset.yaml"])["metadata"]
    seconds = metadata["labels"]["kueue.x-k8s.io/max-exec-time-seconds"]
    assert int(seconds) == pytest.approx(3600, abs=60) and metadata["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert metadata["annotations"].keys() == {"bertgpt/workdir", "provreq.kueue.x-k8s.io/maxRunDurationSeconds"}


def test_the_most_that_it_can_cost(dry, cli):
    found = dry("--on=v5p-16", "--slices=2", "--max-hours=1.5", "--price=4")
    assert (found["max_chip_hours"], found["max_cost"]) == (24, 96)
    assert "Nothing limits" in cli(*BASE, "--on=v5e-8", "--workdir=gs://bucket/a", "--dry-run", "--no-plan").out


def test_python_gives_variables_and_labels_as_dicts():
    where = {"on": "v6e-8", "zone": ["us-east5-a", "us-east5-b"], "project": "p-1", "workdir": "gs://bucket/a"}
    found = bertgpt.launch(config="gpt", **where, env={"A": "1,2"}, label={"b": "c"}, dry_run=True, no_plan=True)
    assert "environment=(A=1,2)" in found["files"]["host.sh"]
    assert "--labels=launched-by=bertgpt,b=c" in found["commands"][0]


@pytest.mark.slow
def test_a_sweep_that_has_begun_is_checked_at_its_own_commit_of_a_data_set(cli, cloud, bucket, hub, trained, tmp_path):
    """The split that it scores has since been deleted on the hub."""
    hub.push("lab/exam", {"test.jsonl": b'{"text": "The cat sat."}\n'})
    model = bucket / "model"
    cli("export", trained("gpt"), "--out", model)
    (tmp_path / "mine.py").write_text(
        "from bertgpt import *\ndef get_experiment():\n"
        "    then = Evaluate('perplexity', 'hf:lab/exam:test')\n"
        f"    return Experiment(model='{model}', variants=dict(only={{}}), then=then, metric='loss', seeds=1)"
    )
    workdir = f"--workdir={bucket / 'sweep'}"
    cli("sweep", tmp_path / "mine.py", workdir)
    hub.push("lab/exam", {"train.jsonl": b'{"text": "The dog sat."}\n'})
    hub_server.forget()
    where = "--on=v5e-8", "--zone=us-east5-a", "--project=my-project"
    assert cli.json("launch", f"--experiment={tmp_path}/mine.py", *where, workdir) == {"job": "finished"}


def test_a_sweep_is_shipped_with_its_file_and_each_shard_is_its_own_launch(cli, emulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "from bertgpt import *\ndef get_experiment(size):\n"
        "    return Experiment(base=f'gpt:{size}', grid={'optim.lr': [1e-3, 2e-3]}, then=Finetune('classify'))"
    )
    command = (
        *BASE[:1],
        *BASE[2:],
        "--experiment=mine.py:small",
        "--on=v5e-8",
        "--workdir=gs://bucket/s",
        "--dry-run",
        "--no-plan",
    )
    assert "cannot reach tfds:glue/sst2:train" in cli.refusal(*command)
    assert "a.csv is only on this machine" in cli.refusal(*command, "--then.train=a.csv")

    data = "--then.train=gs://bucket/a.csv", "--then.valid=gs://bucket/b.csv"
    first, second = (cli.json(*command, *data, "--seeds=2", f"--shard={n}/2") for n in (0, 1))
    job = json.loads(second["files"]["job.json"])
    assert job["arguments"] == ["sweep", "--seeds=2", "--shard=1/2", "mine.py:small", BASE[2], *data]
    assert job["workdir"] == "gs://bucket/s" and "work/mine.py" in second["files"]
    assert first["commands"][1] != second["commands"][1]  # So they are two TPUs.
    planned = cli.json(*job["arguments"], "--dry-run")["results"]
    assert [(row["variant"], row["seed"]) for row in planned] == [("optim.lr=0.002", 0), ("optim.lr=0.002", 1)]
