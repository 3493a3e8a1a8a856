import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bertgpt.model.dropout import dropout


@pytest.mark.parametrize("bits", ["threefry", "hash"])
def test_elements_are_dropped_independently_at_the_rate_and_a_row_goes_by_its_own_key(bits):
    keys_B = jax.random.split(jax.random.key(0), 8)
    found = np.asarray(dropout(jnp.ones((8, 256, 256)), 0.1, keys_B, bits))
    dropped = found == 0
    assert dropped.mean() == pytest.approx(0.1, abs=0.002) and found.mean() == pytest.approx(1, abs=0.002)
    for axis, shift in ((0, 1), (1, 1), (1, 128), (2, 1), (2, 2), (2, 128)):
        assert abs(np.corrcoef(dropped.ravel(), np.roll(dropped, shift, axis).ravel())[0, 1]) < 0.006
    for axis in (1, 2):  # No position or unit is favoured.
        assert dropped.mean((0, axis)).std() == pytest.approx((0.1 * 0.9 / 2048) ** 0.5, rel=0.2)
    np.testing.assert_array_equal(dropout(jnp.ones((2, 256, 256)), 0.1, keys_B[3:5], bits), found[3:5])
