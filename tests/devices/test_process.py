import sys

import jax
import pytest

from bertgpt.devices import process


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory maps is Linux's")
def test_compiled_programs_are_released_only_when_there_are_many(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for most in (10**9, 10):
        monkeypatch.setattr(process, "MOST_MEMORY_MAPS", most)
        process.release_old_programs()
        assert len(cleared) == (most == 10)
