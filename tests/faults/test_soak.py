import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.exhaustive  # `make soak` is the long form.
def test_a_short_soak():
    command = [sys.executable, Path(__file__).with_name("soak.py"), "--kills=6", "--steps=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    killed = re.findall(r"([\w-]+): 1 kills", done.stdout)
    assert sorted(killed) == ["experts", "finetune", "own-layer", "prepare", "sweep", "train"]
