"""Prefetching: threads build this host's rows of the next batches, and copy them to its devices during the step."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bertgpt.batch import Batch
from bertgpt.devices import hosts, sharding
from bertgpt.loaders.text import LoadedBatch

_MOST_WORKERS = 8
_WORKERS_PER_DEVICE = 2
_SPARE_BATCHES = 2  # Queued beyond one for each worker.


def default_workers(mesh: Mesh) -> int:
    """How many threads build batches."""
    if sharding.device(mesh).platform == "cpu":
        return 1  # A CPU's cores are better spent on the step.
    return min(_MOST_WORKERS, _WORKERS_PER_DEVICE * len(mesh.local_devices))


class Prefetcher:
    """Turns a function that builds batches on the host into an iterator over batches on the devices."""

    def __init__(self, mesh: Mesh, batch_size: int) -> None:
        self._sharding = sharding.by_rows(mesh)
        self._batch_size = batch_size
        self.rows = sharding.own_rows(mesh, batch_size)  # The rows of the global batch that this host builds.

    def __call__(
        self, build: Callable[[Any], LoadedBatch], items: Iterable[Any], workers: int = 1
    ) -> Iterator[LoadedBatch]:
        """Yields `build(item)` for each item, in order. `build` makes only `self.rows`, on `workers` threads."""

        def build_and_place(item: Any) -> LoadedBatch:
            loaded = build(item)
            return loaded._replace(batch=self.place(loaded.batch))

        with ThreadPoolExecutor(workers, thread_name_prefix="prefetch") as pool:
            queue: collections.deque[Future[LoadedBatch]] = collections.deque()
            for item in items:
                queue.append(pool.submit(build_and_place, item))
                if len(queue) > workers + _SPARE_BATCHES:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()

    def place(self, host_batch: Batch) -> Batch:
        """The global batch on the devices, from this host's rows of it."""

        def to_global_array(host_rows: np.ndarray) -> jax.Array:
            global_shape = (self._batch_size, *host_rows.shape[1:])
            return jax.make_array_from_process_local_data(self._sharding, host_rows, global_shape)

        return jax.tree.map(to_global_array, host_batch)

    def total(self, count: float) -> float:
        """Turns a count over this host's rows into the count over the global batch."""
        summed_count, summed_rows = np.sum(hosts.gather([count, len(self.rows)]), axis=0)
        hosts_per_row = summed_rows / self._batch_size  # Above 1 where several hosts hold the same rows.
        return float(summed_count / hosts_per_row)
