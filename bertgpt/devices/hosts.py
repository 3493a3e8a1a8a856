"""The processes of one job: how they find each other, agree, stop and fail. One process is a job of one.

They talk through the key-value store of JAX's coordinator, which needs no device and can wait for as long as the
first host takes to tokenize a corpus. Every host must make the same calls in the same order.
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

from bertgpt.utils import console, signals
from bertgpt.utils.errors import Failed, UserError, as_text, require

HEARTBEAT_SECONDS = 60  # A host that is silent for this long has died, and the others abort.
_PATIENCE_MS = 30 * 24 * 3600 * 1000
_FAILURE = "bertgpt/failure"
_turns = itertools.count()


def join(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None, slurm: bool = True
) -> None:
    """With no arguments, it finds the others on Cloud TPU and GKE, and with `slurm` among a job step's tasks.

    In a job of several processes, it must come before any other use of JAX.
    """
    _check_flags(coordinator, processes, process_id)
    if jax.distributed.is_initialized() or (_slurm_tasks() > 1 and not slurm and not coordinator):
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
        "initialization_timeout": 900,  # Hosts finish installing at different times.
    }
    if coordinator is not None and processes is not None and process_id is not None:
        if coordinator.rpartition(":")[0] in (
            "localhost",
            "127.0.0.1",
            "[::1]",
        ):  # By default it would listen on every interface.
            options["coordinator_bind_address"] = coordinator
        jax.distributed.initialize(coordinator, processes, process_id, None, "deactivate", **options)
    elif _slurm_tasks() > 1:
        _join_cluster(local_device_ids=_slurm_gpus(), **options)
    elif _may_be_tpu_pod():
        _join_cluster(**options)
    if _is_shared():
        console.muted = not is_first()
        multihost_utils.sync_global_devices("join")  # On CPUs, the first collective must start within 30 s everywhere.


def _check_flags(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    given = [value is not None for value in (coordinator, processes, process_id)]
    require(all(given) or not any(given), "give --coordinator, --processes and --process-id together")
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
    """Of a job that has not joined. A TPU's back end, which this may start, knows its other hosts even so."""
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
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE")  # "4(x2),3" is two nodes with four tasks, and one with three.
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or not layout:
        return None
    # The fullest node decides, so that every process gets as many GPUs.
    tasks = max(int(group.partition("(")[0]) for group in layout.split(","))
    if tasks == 1:
        return []

    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else on_node
    if not visible:
        return None
    per_task = re.search(r"\d+$", os.environ.get("SLURM_GPUS_PER_TASK", ""))  # "2", or with a type, "a100:2".
    sees_only_its_own = visible * tasks == on_node or (per_task and visible == int(per_task[0]))
    if sees_only_its_own:
        return []

    share = max(1, visible // tasks)
    first = int(os.environ.get("SLURM_LOCALID", 0)) * share % visible  # A task that is bound to one GPU calls it 0.
    return list(range(first, first + share))


def _is_shared() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def _client() -> Any:
    return distributed.global_state.client


def is_first() -> bool:
    """The first host writes whatever is written once."""
    return not _is_shared() or jax.process_index() == 0


def announce(value: Any = None) -> Any:
    """The first host's value, on every host. The first does not wait."""
    if not _is_shared():
        return value
    key = f"bertgpt/{next(_turns)}"
    if is_first():
        _client().key_value_set(key, json.dumps(value))
        return value
    return json.loads(_client().blocking_key_value_get(key, _PATIENCE_MS))


def gather(value: Any = None) -> list[Any]:
    """Every host's value, once all have given one."""
    if not _is_shared():
        return [value]
    key = f"bertgpt/{next(_turns)}"
    if not is_first():
        _client().key_value_set(f"{key}/{jax.process_index()}", json.dumps(value))
        return announce()
    others = [_client().blocking_key_value_get(f"{key}/{n}", _PATIENCE_MS) for n in range(1, jax.process_count())]
    _client().key_value_delete(key)
    return announce([value, *map(json.loads, others)])


@contextlib.contextmanager
def first_then_others() -> Iterator[None]:
    """The others enter once the first host has left, and so find what it has made."""
    if not is_first():
        announce()
    yield
    if is_first():
        announce()


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function to call after each step. A signal to any host makes it true on all, at the same step."""
    if jax.distributed.is_initialized():  # JAX has taken SIGTERM.
        calls = itertools.count(1)  # Not steps: a notice that came before the first call is answered at 1.
        with signals.handled(lambda: os.kill(os.getpid(), signal.SIGTERM), [signal.SIGINT]):
            yield lambda: multihost_utils.reached_preemption_sync_point(next(calls))
    else:
        caught = threading.Event()
        with signals.handled(caught.set):
            yield caught.is_set


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """An error on one host ends every process, with its message and status.

    The others may be inside a collective, which no exception can leave, so a thread of theirs ends them.
    """
    if not _is_shared() or any(thread.name == _FAILURE for thread in threading.enumerate()):
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=[done], name=_FAILURE, daemon=True)
    watcher.start()
    try:
        yield
        gather()  # No host leaves while another may yet fail.
    except (Exception, KeyboardInterrupt) as error:
        status = 75 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, UserError) else 1
        message = as_text(error)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host's error came first.
            _client().key_value_set(_FAILURE, json.dumps([status, f"{message} (on host {jax.process_index()})"]))
            if status == 1 and not isinstance(error, Failed):
                traceback.print_exc()
        watcher.join()
        raise
    finally:
        done.set()
        watcher.join()


def _watch(done: threading.Event) -> None:
    while not done.wait(1):
        try:
            status, message = json.loads(_client().key_value_try_get(_FAILURE))
        except jax.errors.JaxRuntimeError:  # Nothing has failed.
            continue
        console.error(message)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            _client().wait_at_barrier(_FAILURE, 10_000)
        time.sleep(distributed.global_state.service is not None)  # Losing the coordinator would abort the others.
        os._exit(status)
