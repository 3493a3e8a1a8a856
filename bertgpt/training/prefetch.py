"""Builds the next batches and copies them to the devices while the current one is in use."""

import collections
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.sharding import Mesh

from bertgpt import sharding
from bertgpt.training.batches import Rows


def prefetch(source: Iterator[Rows], mesh: Mesh, depth: int = 3) -> Iterator[Rows]:
    def fetch() -> Rows | None:
        rows = next(source, None)
        return rows and rows._replace(batch=jax.device_put(rows.batch, sharding.by_rows(mesh)))

    with ThreadPoolExecutor(1, "prefetch") as worker:
        ahead = collections.deque(worker.submit(fetch) for _ in range(depth))
        while rows := ahead.popleft().result():
            ahead.append(worker.submit(fetch))
            yield rows
