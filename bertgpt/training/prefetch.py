"""Gets this host's rows of each batch onto its devices, ahead of their use."""

import collections
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh

from bertgpt import hosts, sharding
from bertgpt.supply.text import Rows


class Feed:
    def __init__(self, mesh: Mesh, batch_size: int) -> None:
        self._sharding, self._batch_size = sharding.by_rows(mesh), batch_size
        self.rows = sharding.own_rows(mesh, batch_size)

    def __call__(self, source: Iterator[Rows], depth: int = 3) -> Iterator[Rows]:
        """`source` builds only `rows` of each batch. It runs on another thread."""

        def place(own: np.ndarray) -> jax.Array:
            return jax.make_array_from_process_local_data(self._sharding, own, (self._batch_size, *own.shape[1:]))

        def fetch() -> Rows | None:
            rows = next(source, None)
            return rows and rows._replace(batch=jax.tree.map(place, rows.batch))

        with ThreadPoolExecutor(1, "prefetch") as worker:
            ahead = collections.deque(worker.submit(fetch) for _ in range(depth))
            while rows := ahead.popleft().result():
                ahead.append(worker.submit(fetch))
                yield rows

    def total(self, count: float) -> float:
        """From a count over this host's rows to the count over all, in which no row counts twice."""
        counts, rows = np.sum(hosts.gather([count, len(self.rows)]), axis=0)
        return float(counts / (rows / self._batch_size))
