"""What all routes share: a launch's options, the checks on them, and the states of its cloud resource."""

import abc
import enum
import json
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from bertgpt.cloud import host, startup
from bertgpt.cloud.tools import Command, CommandFailed, call
from bertgpt.devices import tpus
from bertgpt.utils import storage
from bertgpt.utils.errors import require

IMAGE = "gcr.io/google.com/cloudsdktool/google-cloud-cli:slim"  # It needs bash, GNU's tools, gcloud and pip.
PREFIX = "bertgpt-"  # Of the name of everything that a launch creates.
SCOPES = "https://www.googleapis.com/auth/cloud-platform"
CHIPS_PER_HOST = 4  # In a slice of several hosts.
MIN_HOURS = 0.25  # Booting, installing and saving take about this long.
_MAX_HOURS = 120 * 24  # Compute Engine's limit.
_MAX_FLEX_START_HOURS = 7 * 24
_MIN_SECONDS_LEFT = 30  # The shortest run that the services accept.

_RESOURCE_NAME = r"[a-z]([a-z0-9-]{,61}[a-z0-9])?"
# For each field that ends up in a command: its pattern, and an example for the error message.
_NAME_FORMATS = {
    "project": (r"[a-z][a-z0-9:.-]*", "my-project"),
    "tpu": (r"[a-zA-Z][\w-]*", "my-tpu"),
    "service_account": (r"\w[\w.-]*(@[\w.-]+)?", "trainer@my-project.iam.gserviceaccount.com"),
    # Not a full path, which gcloud drops from a queued resource in silence.
    "reservation": (rf"{_RESOURCE_NAME}(/reservationBlocks/{_RESOURCE_NAME})?", "my-reservation"),
    "network": (rf"(projects/[\w:.-]+/global/networks/)?{_RESOURCE_NAME}", "my-network"),
    "subnetwork": (rf"(projects/[\w:.-]+/regions/[\w-]+/subnetworks/)?{_RESOURCE_NAME}", "my-subnet"),
    "runtime_version": (r"[a-z][a-z0-9.-]*", "v2-alpha-tpuv6e"),
    "queue": (r"[a-z0-9]([a-z0-9.-]{,61}[a-z0-9])?", "my-queue"),
}
_LABEL = re.compile(r"[a-z]([a-z0-9_-]{,61}[a-z0-9])?=[a-z0-9]([a-z0-9_-]{,61}[a-z0-9])?")  # Fits Kubernetes too.
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_NAMES_A_SECRET = re.compile(r"(^|_)(TOKEN|API_KEY|ACCESS_KEY|SECRET|PASSWORD)$", re.IGNORECASE)
_TOKEN = re.compile(r"hf_[A-Za-z]{30,}|[0-9a-f]{32,}|wandb_v1_\w+")  # Hugging Face's, and Weights & Biases'.
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")
_ZONE = re.compile(r"[a-z]+-[a-z]+\d+-[a-z0-9]+")
# The options that only some routes have.
MACHINE_OPTIONS = tuple("zones flex_start reservation network subnetwork internal_ips runtime_version labels".split())
_OPTIONAL = (*MACHINE_OPTIONS, "queue", "no_install")


class Phase(enum.Enum):
    WAITING = "waiting for a TPU"
    CHANGING = "being set up or taken down"
    RUNNING = "running"
    LOST = "lost its TPU"
    REFUSED = "refused for good"
    ENDED = "ended"


class State(NamedTuple):
    name: str
    """In the service's own words."""
    phase: Phase
    reason: str = ""

    @property
    def is_alive(self) -> bool:
        """Whether it runs, or will without any help."""
        return self.phase in (Phase.WAITING, Phase.CHANGING, Phase.RUNNING)


@dataclass(frozen=True)
class Backend(abc.ABC):
    """Where one launch runs. Its fields are stored in `launch.json`, and are enough to start it again."""

    workdir: str
    id: str  # Tells this launch from others in the same workdir.
    on: str  # The accelerator, as in v5e-8.
    zone: str  # Where the TPU was last asked for.
    project: str
    slices: int = 1
    spot: bool = False
    max_restarts: int = 5
    service_account: str | None = None
    tpu: str | None = None  # The name of an existing TPU.
    image: str = IMAGE
    context: str | None = None  # The kubectl context.
    zones: list[str] = field(default_factory=list)  # All those to try, if there are several.
    flex_start: bool = False
    reservation: str | None = None
    network: str | None = None
    subnetwork: str | None = None
    internal_ips: bool = False
    runtime_version: str | None = None
    queue: str | None = None
    no_install: bool = False
    host_network: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # Each variable's secret, by its name in Secret Manager.
    max_hours: float | None = None
    deadline: int | None = None  # In Unix time: `max_hours` after the launch.
    was_refused: bool = False  # Nothing exists in `zone`, and it may be no zone at all.

    via: ClassVar[str]
    title: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    """Those of `_OPTIONAL` that this route has."""
    delete_permission: ClassVar[str | None] = None
    """What a host needs to release its TPU. None where it does not do so."""
    delete_role: ClassVar[str] = ""

    def __post_init__(self) -> None:
        self._check_names()
        require(self.hardware.chip.platform == "tpu", f"launch creates TPUs only, and --on={self.on} is a GPU")
        require(self.max_restarts >= 0, "--max-restarts must be 0 or more")
        for option in _OPTIONAL:
            flag = "a list in --zone" if option == "zones" else _flag(option)
            require(option in self.options or not getattr(self, option), f"{flag} cannot go with {self.title}")
        kinds = [_flag(option) for option in ("spot", "flex_start", "reservation") if getattr(self, option)]
        require(len(kinds) <= 1, f"{' and '.join(kinds)} are different ways to get a TPU: choose one")
        require(not (self.reservation and self.zones), "a reservation is in one zone, so --zone cannot list several")

        most_hours = _MAX_FLEX_START_HOURS if self.flex_start else _MAX_HOURS
        if self.max_hours is None:
            require(not self.flex_start, f"--flex-start needs --max-hours, up to {most_hours}")
        else:
            require(MIN_HOURS <= self.max_hours <= most_hours, f"--max-hours must be from {MIN_HOURS} to {most_hours}")

    def _check_names(self) -> None:
        for option, (pattern, example) in _NAME_FORMATS.items():
            value = getattr(self, option)
            require(
                value is None or re.fullmatch(pattern, value, re.ASCII),
                f"{_flag(option)}={value!r} is not a valid name: it should look like {example}",
            )
        for zone in self.all_zones:
            is_zone = re.fullmatch("[a-z][a-z0-9-]*", zone)
            require(is_zone, f"--zone={zone!r} is not a valid name: it should look like us-east5-a")
        require(
            not re.search(r"[*?\[\]#\x00-\x1f]", self.workdir),
            f"{self.workdir!r}: gcloud would read *, ?, # or brackets as a pattern, so choose a workdir without them",
        )
        for key, value in self.labels.items():
            advice = "each side has up to 63 lowercase letters, digits, - and _, as in team=nlp"
            require(_LABEL.fullmatch(f"{key}={value}"), f"--label {key}={value} is not a valid label: {advice}")

        # These messages leave out the values, which may be secrets that were given by mistake.
        for name in (*self.env, *self.secrets):
            require(_VARIABLE.fullmatch(name), "--env and --secret must start with a variable's name, as in HF_TOKEN=")
        for name, value in self.env.items():
            advice = f"put it in Secret Manager, and pass --secret {name}=SECRET"
            is_secret = _NAMES_A_SECRET.search(name) or _URL_WITH_PASSWORD.search(value)
            require(not is_secret, f"--env would store {name} in the bucket: {advice}")
            require(name not in self.secrets, f"{name} is set by both --env and --secret")
        for name, secret in self.secrets.items():
            is_reference = host.SECRET.fullmatch(secret) and not _TOKEN.fullmatch(secret)
            require(is_reference, f"--secret {name}= takes the name of a secret in Secret Manager, and not its value")

    def check_new(self) -> None:
        """Refuses what the service would. A stored launch is not held to this, so that it can still be stopped."""
        for zone in self.all_zones:
            require(_ZONE.fullmatch(zone), f"--zone={zone} is not a zone: it should look like us-east5-a")
            region, _, _letter = zone.rpartition("-")
            if self.subnetwork and "/" in self.subnetwork:
                require(f"/regions/{region}/" in self.subnetwork, f"--subnetwork is not in the region of {zone}")
        if self.service_account and self.delete_permission:
            require("@" in self.service_account, f"with {self.title}, --service-account takes an email address")
        names_block = "/" in (self.reservation or "")
        require(not names_block or self.via == "compute", "only --via compute can take one block of a reservation")

    @property
    def hardware(self) -> tpus.Tpu:
        return tpus.find(self.on, self.slices)

    @property
    def all_zones(self) -> list[str]:
        return self.zones or [self.zone]

    @property
    def region(self) -> str:
        region, _, _letter = self.zone.rpartition("-")
        return region

    @property
    def name(self) -> str:
        """The cloud resource's name. It depends only on the workdir, and leaves room in a pod name's 63 characters."""
        _parent, _, folder = self.workdir.rpartition("/")
        slug = re.sub("[^a-z0-9]+", "-", folder.lower())[:16].strip("-")
        digest = storage.fingerprint(self.workdir)[:8]
        return f"{PREFIX}{slug}-{digest}" if slug else f"{PREFIX}{digest}"

    @property
    def launch_dir(self) -> Path:
        """The folder in the bucket that holds the code, the logs, any request to stop, and finally the exit status."""
        return storage.to_path(self.workdir) / ".launch" / self.id

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    @property
    def deadline_text(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.deadline))

    @property
    def seconds_left(self) -> int:
        assert self.deadline
        return max(_MIN_SECONDS_LEFT, self.deadline - int(time.time()))

    @property
    def service_enforces_deadline(self) -> bool:
        """A limit on the time from the machine's start does not count, since it leaves out the wait."""
        return False

    @property
    def recovers_unwatched(self) -> bool:
        """Whether the service replaces a preempted TPU by itself."""
        return False

    @abc.abstractmethod
    def files(self) -> dict[str, str]:
        """The files that the start commands need."""

    @abc.abstractmethod
    def start_commands(self) -> list[Command]: ...

    @abc.abstractmethod
    def describe_command(self) -> Command: ...

    @abc.abstractmethod
    def delete_commands(self) -> list[Command]:
        """The first one ends the billing. There are none if the TPU is not ours to delete."""

    @abc.abstractmethod
    def parse_state(self, description: dict[str, Any]) -> State: ...

    def adapted(self) -> "Backend":
        """With the fields that only the service can fill in."""
        return self

    def query_state(self) -> State | None:
        """The cloud resource's state, or None if it does not exist."""
        if self.was_refused:
            return None
        try:
            return self.parse_state(json.loads(call(self.describe_command())))
        except CommandFailed as error:
            if error.is_not_found:
                return None
            raise

    def script(self, restarts: int | None, release_url: str = "") -> str:
        """What every host runs. `restarts` is None where something else restarts the hosts."""
        orders = host.Orders(
            launch_dir=str(self.launch_dir),
            restarts=restarts,
            project=self.project,
            secrets=self.secrets,
            pause=host.PAUSE_SECONDS,
            hung_seconds=host.HUNG_SECONDS,
            save_seconds=host.SAVE_SECONDS,
        )
        return startup.script(orders, self.env, self.deadline, not self.no_install, release_url, self.delete_role)

    def gcloud(self, *words: str) -> Command:
        return ["gcloud", *words, f"--project={self.project}", "--quiet"]

    @property
    def all_labels(self) -> dict[str, str]:
        return {"launched-by": "bertgpt"} | self.labels

    def host_flags(self) -> list[str]:
        """The flags that a queued resource and an instance template share."""
        labels = ",".join(f"{key}={value}" for key, value in self.all_labels.items())
        flags = [
            "--metadata-from-file=startup-script=host.sh",
            f"--scopes={SCOPES}",
            f"--labels={labels}",
            f"--description={self.workdir}",
        ]
        if self.service_account:
            flags.append(f"--service-account={self.service_account}")
        if self.network:
            flags.append(f"--network={self.network}")
        return flags


def _flag(option: str) -> str:
    return "--label" if option == "labels" else f"--{option.replace('_', '-')}"
