import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertgpt.data import order
from bertgpt.data.keyed import mix, permute, uniform
from bertgpt.data.order import Order, Origin


def read(steps, source=0, **options):
    walk = Order(**{"weights": [1], "batch_size": 8, "seed": 0, **options})
    pairs = [walk.at(step, np.arange(walk.batch_size)) for step in steps]
    return np.concatenate([windows[sources == source] for sources, windows in pairs])


@pytest.mark.parametrize("size", [*range(1, 20), 255, 256, 257, 65_537])
def test_permute_is_a_permutation(size):
    assert sorted(permute(np.arange(size), size, 7)) == list(range(size))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(1, 70_000), st.integers(0, 2**32 - 1), st.integers(0, 10**6), st.booleans())
def test_the_order_is_a_permutation_at_every_size_and_epoch(size, seed, epoch, large):
    walk = Order([size, order.LARGE * large], [1, 0], 8, seed)
    assert np.array_equal(np.sort(walk._shuffle(0, epoch * size + np.arange(size))), np.arange(size))


def test_each_epoch_reads_every_window_once_in_a_new_order():
    first, second = read(range(25), windows=[100]).reshape(2, 100)
    assert sorted(first) == sorted(second) == list(range(100))
    assert (first != second).mean() > 0.9
    # Seed 1's first epoch is not seed 0's second.
    assert (read(range(13), windows=[100], seed=1)[:100] != second).mean() > 0.9


def test_a_large_corpus_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr(order, "LARGE", 1000)
    windows = read(range(256), windows=[2048]).reshape(4, 64, 8)
    assert sorted(windows.ravel()) == list(range(2048))
    assert (windows // 64 == windows[:, :1] // 64).all()
    later = read(range(64 * 7, 64 * 8), windows=[2070]).reshape(64, 8)  # In the second epoch.
    assert (later // 64 == later[0] // 64).all()
    uneven = read(range(7 * 64), windows=[1001], batch_size=143)  # 64 epochs.
    assert set(np.bincount(uneven)) <= {63, 64, 65}


def test_a_mixture_keeps_its_shares_and_each_source_its_epochs():
    options = {"windows": [300, 5000, 10], "weights": [3, 1, 0]}
    assert sorted(read(range(50), 0, **options)) == list(range(300))
    assert len(set(read(range(50), 1, **options))) == 100
    assert len(read(range(50), 2, **options)) == 0


@pytest.mark.parametrize("windows", [1000, 2**21])
def test_a_new_batch_size_goes_on_without_a_repeat(windows):
    origin = Origin().after(10, Order([windows], [1], 8, 0).block, 8)
    both = [*read(range(10), windows=[windows]), *read(range(10, 100), windows=[windows], batch_size=4, origin=origin)]
    assert len(set(both)) == len(both)


def test_the_order_of_format_1_is_fixed():
    """Stored runs resume on these numbers."""
    assert int(mix(0)[0]) == 0xE220A8397B1DCDAF  # SplitMix64's first output.
    assert uniform(mix(1), 2, 2).tolist() == [[0.5438435738014328, 0.1399537808043273]]
    assert read([3], windows=[1000], seed=5).tolist() == [689, 155, 424, 279, 346, 881, 16, 238]
    assert read([10**6], 1, windows=[10**9, 10**7], weights=[1, 1]).tolist() == [9217101, 3481827, 9045576, 263880]
