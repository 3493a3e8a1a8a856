import json
import os
import subprocess
import sys
from pathlib import Path


def test_embeddings_and_chosen_positions_are_right_on_meshes_of_three_axes():
    script = [sys.executable, Path(__file__).with_name("on_gathers.py")]
    done = subprocess.run(script, env={**os.environ, "JAX_NUM_CPU_DEVICES": "8"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout) == []
