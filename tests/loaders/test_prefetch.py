import threading

import numpy as np
from helpers import make_job

from bertgpt.devices import sharding
from bertgpt.loaders.prefetch import Prefetcher
from bertgpt.settings import MeshShape


def test_batches_come_in_order_although_a_later_one_is_built_first(text):
    loader = make_job("bert", text).data.loader
    expected = [loader.at(step).batch.encoder.ids for step in range(9)]
    second_is_built = threading.Event()

    def build(step):
        if step == 0:
            assert second_is_built.wait(60)
        loaded = loader.at(step)
        if step == 1:
            second_is_built.set()
        return loaded

    prefetcher = Prefetcher(sharding.make_mesh(MeshShape()), batch_size=8)
    found = [loaded.batch.encoder.ids for loaded in prefetcher(build, range(9), workers=3)]
    np.testing.assert_array_equal(found, expected)
