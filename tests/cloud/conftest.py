import os
import shutil
import time
import types

import pytest
from stand_in.service import Cloud

from bertgpt.cloud import host, pins
from bertgpt.cloud.backends import backend


@pytest.fixture
def cloud(tmp_path, monkeypatch, emulator):
    stand_in = Cloud(tmp_path / "cloud")
    monkeypatch.setenv("PATH", f"{stand_in.root / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN", str(stand_in.root))
    for tool in ("curl", "gcloud", "kubectl", "apt-get"):  # The real ones would call Google, or change this machine.
        assert shutil.which(tool) == str(stand_in.root / "bin" / tool)
    assert os.environ["GCE_METADATA_HOST"].startswith("127.0.0.1:")
    monkeypatch.setattr(host, "PAUSE_SECONDS", 1)
    monkeypatch.setattr(pins, "resolve", lambda required, preferred: preferred)  # test_pins.py runs the real one.
    clock = types.SimpleNamespace(time=stand_in.now, strftime=time.strftime, gmtime=time.gmtime)
    monkeypatch.setattr(backend, "time", clock)
    yield stand_in
    stand_in.close()
