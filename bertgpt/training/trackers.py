"""Copies a run's metrics to Weights & Biases (W&B) or MLflow, into one tracker run however often it is resumed.

Each start asks the tracker which steps it has, and only later ones are sent. So a step that is replayed after a kill
appears once, and a line that never arrived is sent from `metrics.jsonl`.
"""

import collections
import contextlib
import importlib.util
import json
import os
import posixpath
import re
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bertgpt.training.metrics import Line
from bertgpt.utils import console, records, storage
from bertgpt.utils.errors import UserError, one_line, require

if TYPE_CHECKING:
    from bertgpt.training.callbacks import Progress

_FORMAT = 1
_DEFAULT_PROJECT = "bertgpt"
_MLFLOW_NAME_LENGTH = 240  # Of the 250 allowed, which leaves room for a hash.
_MLFLOW_PARAM_LENGTH = 6000


def make(name: str) -> "Tracker":
    """Returns the tracker, without importing its library or contacting its server."""
    kinds = {"wandb": _Wandb, "mlflow": _Mlflow}
    require(name in kinds, f"log.to has no tracker {name!r}: choose wandb or mlflow")
    require(importlib.util.find_spec(name), f"log.to={name} needs its library: pip install 'bertgpt[{name}]'")
    return kinds[name]()


class Tracker:
    """A callback for process 0. A failure at the start is a `UserError`, and a later one is only a warning."""

    name: str
    _remedy: str
    _is_open = False
    _has_warned = False

    def start(self, progress: "Progress") -> None:
        path = progress.workdir / "trackers.json"
        run_ids = {}
        if storage.exists(path):
            run_ids = records.read(path, _FORMAT, {"runs": {"*": str}}, "Delete it to start new tracker runs")["runs"]
        try:
            run_ids[self.name] = self._open(run_ids.get(self.name), progress)
        except Exception as error:  # Each library, and each of MLflow's stores, has error types of its own.
            raise UserError(f"log.to={self.name} cannot start: {_reason(error)}. {self._remedy}") from None
        self._is_open = True
        records.write(path, _FORMAT, {"runs": run_ids})
        with self._warning_on_failure():
            self._send(progress.history)

    def write(self, progress: "Progress") -> None:
        with self._warning_on_failure():
            self._send([progress.line])

    def close(self, progress: "Progress") -> None:
        if self._is_open:
            self._is_open = False
            with self._warning_on_failure():
                self._end(is_finished=progress.step == progress.steps)

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                reason = _reason(error)
                console.warn(f"cannot log to {self.name}: {reason}. What it lacks is sent later, or at the next start")

    def _open(self, run_id: str | None, progress: "Progress") -> str:
        """Resumes the tracker's run or creates one, and returns its id."""
        raise NotImplementedError

    def _send(self, lines: list[Line]) -> None:
        """Sends the values that the tracker does not have, without waiting for its server."""
        raise NotImplementedError

    def _end(self, is_finished: bool) -> None:
        raise NotImplementedError


class _Wandb(Tracker):
    """The library uploads from a process of its own, which also tries again after an outage."""

    name = "wandb"
    _remedy = "Run `wandb login` or set WANDB_API_KEY, check WANDB_BASE_URL, or set WANDB_MODE=offline"

    def _open(self, run_id: str | None, progress: "Progress") -> str:
        import wandb

        given = wandb.setup().settings
        is_online = given.mode not in ("offline", "dryrun", "disabled")
        if is_online:
            require(wandb.login(prompt=False), "not logged in")  # `init` would prompt for a key.
        folder = storage.default_cache() if storage.is_remote(progress.workdir) else progress.workdir
        self._run = wandb.init(
            id=run_id or uuid.uuid4().hex,
            # Offline, each start writes the whole run so far. `wandb sync` would append a resumed one, renumbered.
            resume="allow" if is_online else None,
            reinit="create_new",
            project=given.project or _DEFAULT_PROJECT,
            name=given.run_name or _run_name(progress.workdir),
            config=progress.config,
            dir=os.environ.get("WANDB_DIR") or str(folder),
            settings=wandb.Settings(
                console="off",  # It would upload stdout and every redraw of the progress bar.
                quiet=True,
                finish_timeout=given.finish_timeout or 60,  # By default it waits for a lost server for ever.
                finish_timeout_raises=True,
            ),
        )
        self._next_step = self._run.step
        return self._run.id

    def _send(self, lines: list[Line]) -> None:
        for line in lines:
            if line["step"] >= self._next_step:
                self._run.log(_values(line), step=line["step"], commit=True)

    def _end(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


class _Mlflow(Tracker):
    """Uploads on a thread. The library's own asynchronous logging drops a batch that fails."""

    name = "mlflow"
    _remedy = "Check MLFLOW_TRACKING_URI, which names the server, and MLFLOW_EXPERIMENT_NAME"

    def _open(self, run_id: str | None, progress: "Progress") -> str:
        # By default the client tries a lost server for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        import mlflow

        require(mlflow.is_tracking_uri_set(), "no server is set")  # The default is a database in the current folder.
        self._client = mlflow.MlflowClient()
        run = self._find_run(run_id) or self._create_run(_run_name(progress.workdir))
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_config(progress.config, run)
        self._unsent: collections.deque[tuple[Line, int]] = collections.deque()
        self._last_steps: dict[str, int] | None = None
        self._thread = ThreadPoolExecutor(1, "mlflow")
        return self._run_id

    def _find_run(self, run_id: str | None) -> Any:
        from mlflow import MlflowException

        if run_id is None:
            return None
        try:
            run = self._client.get_run(run_id)
            if run.info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        console.warn(f"MLflow no longer has the run {run_id}: starting a new one, with all the metrics so far")
        return None

    def _create_run(self, run_name: str) -> Any:
        from mlflow import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_PROJECT
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # A trial on another machine may have been first.
                    raise
        experiment = self._client.get_experiment_by_name(name)
        return self._client.create_run(experiment.experiment_id, run_name=run_name)

    def _log_config(self, config: dict[str, Any], run: Any) -> None:
        """A param cannot change, so a key's value after a resume goes in the tag `resumed.KEY`."""
        from mlflow.entities import Param, RunTag

        params = []
        tags = []
        for key, value in config.items():
            text = value if isinstance(value, str) else json.dumps(value)
            text = text[:_MLFLOW_PARAM_LENGTH]
            name = _mlflow_name(key)
            tag = _mlflow_name(f"resumed.{key}")
            if name not in run.data.params:
                params.append(Param(name, text))
            elif text != run.data.tags.get(tag, run.data.params[name]):
                tags.append(RunTag(tag, text))
        self._client.log_batch(self._run_id, params=params, tags=tags, synchronous=True)

    def _send(self, lines: list[Line]) -> None:
        milliseconds = int(time.time() * 1000)
        self._unsent.extend((line, milliseconds) for line in lines)
        self._thread.submit(self._try_upload)

    def _try_upload(self) -> None:
        with self._warning_on_failure():
            self._upload()

    def _upload(self) -> None:
        from mlflow.entities import Metric

        # The client splits a long line into batches, so a kill or a failure can leave part of one on the server.
        # Hence the last step is kept for each name, and is forgotten until this upload has succeeded.
        last_steps = self._last_steps
        self._last_steps = None
        if last_steps is None:
            latest = self._client.get_run(self._run_id).data.to_proto().metrics
            last_steps = {metric.key: metric.step for metric in latest}
        while self._unsent:
            line, milliseconds = self._unsent[0]
            step = line["step"]
            metrics = [Metric(_mlflow_name(name), value, milliseconds, step) for name, value in _values(line).items()]
            missing = [metric for metric in metrics if step > last_steps.get(metric.key, -1)]
            self._client.log_batch(self._run_id, metrics=missing, synchronous=True)
            self._unsent.popleft()
        self._last_steps = last_steps

    def _end(self, is_finished: bool) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._upload()
        with contextlib.redirect_stdout(sys.stderr):  # It prints the run's address.
            self._client.set_terminated(self._run_id, "FINISHED" if is_finished else "KILLED")


def _reason(error: Exception) -> str:
    return one_line(error, 300).rstrip(".") or type(error).__name__


def _values(line: Line) -> dict[str, float]:
    return {name: value for name, value in line.items() if name != "step" and value is not None}


def _run_name(workdir: Path) -> str:
    """Returns the workdir's name or, for a sweep's trial and its fine-tuning runs, the path from the sweep on."""
    path = storage.to_path(workdir)
    trial = re.search(r"[^/]+/[^/]+/seed-\d+(/then/.+)?$", str(path))
    return trial.group() if trial else path.name


def _mlflow_name(name: str) -> str:
    """Returns a name that MLflow allows: a short, normalised, relative path. A hash keeps changed names apart."""
    safe = re.sub(r"[^\w.\- /]", "_", name)
    safe = posixpath.normpath(safe).lstrip("./")[:_MLFLOW_NAME_LENGTH]
    if safe == name:
        return name
    return f"{safe}-{storage.fingerprint(name)[:6]}"
