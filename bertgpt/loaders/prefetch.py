"""Gets this host's rows of each batch onto its devices, ahead of their use."""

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


def default_workers(mesh: Mesh) -> int:
    """A CPU's cores are better spent on the step."""
    return 1 if sharding.device(mesh).platform == "cpu" else min(8, 2 * len(mesh.local_devices))


class Prefetcher:
    def __init__(self, mesh: Mesh, batch_size: int) -> None:
        self._sharding, self._batch_size = sharding.by_rows(mesh), batch_size
        self.rows = sharding.own_rows(mesh, batch_size)

    def __call__(
        self, build: Callable[[Any], LoadedBatch], items: Iterable[Any], workers: int = 1
    ) -> Iterator[LoadedBatch]:
        """`build(item)` for each item, in order. It makes only `rows` of a batch, and runs on `workers` threads."""

        def fetch(item: Any) -> LoadedBatch:
            rows = build(item)
            return rows._replace(batch=self.place(rows.batch))

        with ThreadPoolExecutor(workers, "prefetch") as pool:
            ahead = collections.deque[Future[LoadedBatch]]()
            for item in items:
                ahead.append(pool.submit(fetch, item))
                if len(ahead) > workers + 2:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def place(self, own: Batch) -> Batch:
        """The whole batch on the devices, from this host's rows of it."""

        def place(x: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(self._sharding, x, (self._batch_size, *x.shape[1:]))

        return jax.tree.map(place, own)

    def total(self, count: float) -> float:
        """From a count over this host's rows to the count over all, in which no row counts twice."""
        counts, rows = np.sum(hosts.gather([count, len(self.rows)]), axis=0)
        return float(counts / (rows / self._batch_size))
