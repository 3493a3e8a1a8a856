"""The processes of one job: how they find each other, exchange values, stop together and fail together.

They talk through the key-value store of JAX's coordinator, which needs no device and can wait for as long as
process 0 takes to tokenize a corpus. Every host must make the same calls in the same order. All of this also works
in a job of one process.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax.experimental import multihost_utils

from bertgpt.utils import console, signals, storage
from bertgpt.utils.errors import Failed, UserError, as_text, failure_status, require

HEARTBEAT_SECONDS = 60  # A host that is silent for this long has died, and the others abort.
_JOIN_TIMEOUT_SECONDS = 900  # Hosts finish installing at different times.
_WAIT_TIMEOUT_MS = 30 * 24 * 3600 * 1000
_FAILURE_BARRIER_MS = 10_000
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_FAILURE = "bertgpt/failure"  # The key of the first error, and the name of the thread that watches for it.
_key_numbers = itertools.count()

# Exit statuses.
_ERROR = 1
_USER_ERROR = 2
_INTERRUPTED = 75


def join(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None, slurm: bool = True
) -> None:
    """Connects this process to the job's others. With several, it must come before any other use of JAX.

    With no arguments, it finds them on Cloud TPU and GKE, and if `slurm` is true, among a job step's tasks.
    """
    _check_flags(coordinator, processes, process_id)
    is_independent_slurm_task = _slurm_tasks() > 1 and not slurm and not coordinator
    if jax.distributed.is_initialized() or is_independent_slurm_task:
        return
    if xla_bridge.backends_are_initialized():  # As in a notebook. It is too late to join, which suits one process.
        count = processes or _expected_processes()
        require(
            count == 1,
            f"this is one of {count} processes, but JAX was used before they joined: "
            "call jax.distributed.initialize() in each, before anything else that uses JAX",
        )
        return

    options: dict[str, Any] = {
        "heartbeat_timeout_seconds": int(os.environ.get("BERTGPT_HEARTBEAT_SECONDS", HEARTBEAT_SECONDS)),
        "initialization_timeout": _JOIN_TIMEOUT_SECONDS,
    }
    if coordinator is not None and processes is not None and process_id is not None:
        host, _, _ = coordinator.rpartition(":")
        if host in _LOOPBACK_HOSTS:  # By default the coordinator would listen on every interface.
            options["coordinator_bind_address"] = coordinator
        jax.distributed.initialize(coordinator, processes, process_id, cluster_detection_method="deactivate", **options)
    elif _slurm_tasks() > 1:
        _join_cluster(local_device_ids=_slurm_gpus(), **options)
    elif _may_be_tpu_pod():
        _join_cluster(**options)

    if _is_multi_host():
        console.muted = not is_first()
        multihost_utils.sync_global_devices("join")  # On CPUs, the first collective must start within 30 s everywhere.


def _check_flags(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    is_set = [value is not None for value in (coordinator, processes, process_id)]
    require(all(is_set) or not any(is_set), "give --coordinator, --processes and --process-id together")
    if coordinator is None or processes is None or process_id is None:
        return
    host, _, port = coordinator.rpartition(":")
    require(host and port.isdecimal() and 0 < int(port) < 2**16, f"--coordinator is HOST:PORT, not {coordinator}")
    require(0 <= process_id < processes, f"--process-id must be at least 0 and below --processes={processes}")


def _join_cluster(**options: Any) -> None:
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:  # JAX found no cluster, which suits a lone TPU.
        count = _expected_processes()
        require(
            count == 1,
            f"this is one of {count} processes, but JAX cannot find the others ({error}): "
            "give --coordinator, --processes and --process-id",
        )


def _expected_processes() -> int:
    """The size of a job that has not joined. A TPU's back end, which this may start, knows its other hosts anyway."""
    if _slurm_tasks() > 1:
        return _slurm_tasks()
    return jax.process_count()


def _may_be_tpu_pod() -> bool:
    on_tpu = "TPU_ML_PLATFORM" in os.environ  # JAX sets it.
    on_kaggle = os.environ.get("TPU_PROCESS_ADDRESSES") == "local"  # JAX would wait for a host of that name.
    return on_tpu and not on_kaggle


def _slurm_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _slurm_gpus() -> list[int] | None:
    """This task's share of the GPUs that it sees. Empty means all of them, and None leaves the choice to JAX.

    JAX's choice is $JAX_LOCAL_DEVICE_IDS, or else the one GPU numbered $SLURM_LOCALID.
    """
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or not layout:
        return None
    tasks = _most_tasks_on_a_node(layout)  # The fullest node decides, so that every process gets as many GPUs.
    if tasks == 1:
        return []

    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else on_node
    if not visible:
        return None
    sees_only_its_own = visible * tasks == on_node or visible == _slurm_gpus_per_task()
    if sees_only_its_own:
        return []

    share = max(1, visible // tasks)
    local_id = int(os.environ.get("SLURM_LOCALID", 0))
    first = local_id * share % visible  # A task that is bound to one GPU calls it 0.
    return list(range(first, first + share))


def _most_tasks_on_a_node(layout: str) -> int:
    """A `layout` of "4(x2),3" is two nodes with four tasks, and one with three."""
    most = 0
    for group in layout.split(","):
        tasks, _, _ = group.partition("(")
        most = max(most, int(tasks))
    return most


def _slurm_gpus_per_task() -> int | None:
    count = re.search(r"\d+$", os.environ.get("SLURM_GPUS_PER_TASK", ""))  # "2", or with a type, "a100:2".
    return int(count.group()) if count else None


def _is_multi_host() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def _client() -> Any:
    return distributed.global_state.client


def _next_key() -> str:
    """A new key in the coordinator's store. Hosts make the same calls in the same order, so they get the same keys."""
    return f"bertgpt/{next(_key_numbers)}"


def is_first() -> bool:
    """Whether this is process 0, which writes whatever is written only once."""
    return not _is_multi_host() or jax.process_index() == 0


def broadcast(value: Any = None) -> Any:
    """Returns process 0's value on every host. Process 0 does not wait for the others."""
    if not _is_multi_host():
        return value
    key = _next_key()
    if is_first():
        _client().key_value_set(key, json.dumps(value))
        return value
    return json.loads(_client().blocking_key_value_get(key, _WAIT_TIMEOUT_MS))


def gather(value: Any = None) -> list[Any]:
    """An all-gather, and so a barrier: returns the list of every host's value."""
    if not _is_multi_host():
        return [value]
    key = _next_key()
    if not is_first():
        _client().key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
        return broadcast()
    values = [value]
    for process_index in range(1, jax.process_count()):
        encoded = _client().blocking_key_value_get(f"{key}/{process_index}", _WAIT_TIMEOUT_MS)
        values.append(json.loads(encoded))
    _client().key_value_delete(key)
    return broadcast(values)


@contextlib.contextmanager
def first_then_others() -> Iterator[None]:
    """Process 0 runs the body first. The others enter once it has left, and so find the files that it has made."""
    if not is_first():
        broadcast()
    yield
    if is_first():
        broadcast()


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function to call after each step. A signal to any host makes it true on all, at the same step."""
    if jax.distributed.is_initialized():  # JAX has taken SIGTERM.
        calls = itertools.count(1)  # Calls and not steps, since JAX answers an earlier preemption notice at 1.
        with signals.handled(lambda: os.kill(os.getpid(), signal.SIGTERM), [signal.SIGINT]):
            yield lambda: multihost_utils.reached_preemption_sync_point(next(calls))
    else:
        caught = threading.Event()
        with signals.handled(caught.set):
            yield caught.is_set


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """An error on one host ends every process, with its message and status.

    The others may be inside a collective, which no exception can leave, so a watcher thread in each ends it.
    """
    is_already_watched = any(thread.name == _FAILURE for thread in threading.enumerate())
    if not _is_multi_host() or is_already_watched:
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_exit_on_failure, args=[done], name=_FAILURE, daemon=True)
    watcher.start()
    try:
        with storage.blaming_outages():
            yield
        gather()  # No host leaves while another may yet fail.
    except (Exception, KeyboardInterrupt) as error:
        _publish_failure(error)
        watcher.join()
        raise
    finally:
        done.set()
        watcher.join()


def _publish_failure(error: BaseException) -> None:
    status = _exit_status(error)
    message = f"{as_text(error)} (on host {jax.process_index()})"
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host's error came first.
        _client().key_value_set(_FAILURE, json.dumps([status, message]))
        if status == _ERROR and not isinstance(error, Failed):
            traceback.print_exc()


def _exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    if isinstance(error, UserError):
        return _USER_ERROR
    return failure_status(error)


def _exit_on_failure(done: threading.Event) -> None:
    """Looks for a published failure once a second, until `done`, and exits the process if there is one."""
    while not done.wait(1):
        try:
            status, message = json.loads(_client().key_value_try_get(_FAILURE))
        except jax.errors.JaxRuntimeError:  # Nothing has failed.
            continue
        console.error(message)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            _client().wait_at_barrier(_FAILURE, _FAILURE_BARRIER_MS)
        is_coordinator = distributed.global_state.service is not None
        if is_coordinator:  # It exits last, since losing it would abort the others.
            time.sleep(1)
        os._exit(status)
