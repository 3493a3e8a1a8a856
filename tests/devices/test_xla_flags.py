"""The compiler flags that a process adds, on stand-ins for each accelerator."""

import os
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src import hardware_utils, xla_bridge

from bertgpt.devices import process, tpus, xla_flags

ALL_GATHER = "xla_enable_async_all_gather"
SCHEDULER = "--xla_gpu_enable_latency_hiding_scheduler"


class Machine:
    def __init__(self, monkeypatch, folder):
        self._monkeypatch = monkeypatch
        self._folder = folder

    def attach_tpu(self, generation):
        chips = (4, hardware_utils.TpuVersion[generation])
        self._monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: chips)

    def attach_gpu(self):
        self._monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: True)

    def install_plugin(self, name):
        plugin = self._folder / "jax_plugins" / name
        plugin.mkdir(parents=True)
        (plugin / "__init__.py").touch()
        (plugin.parent / "__init__.py").touch()  # So that it hides any plugin that is really installed.
        self._monkeypatch.syspath_prepend(self._folder)
        self._monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One with no accelerator and no flags, whose back end has not started."""
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (0, None))
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: False)
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    with mock.patch.dict(os.environ):
        for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "BERTGPT_XLA_FLAGS", "CUDA_VISIBLE_DEVICES"):
            os.environ.pop(name, None)
        yield Machine(monkeypatch, tmp_path)
    jax.config.update("jax_platforms", platforms)


def adds_nothing():
    before = dict(os.environ)
    xla_flags.apply()
    return dict(os.environ) == before


@pytest.mark.parametrize("generation", [name for name, chip in tpus.CHIPS.items() if chip.platform == "tpu"])
def test_preparing_a_process_gives_each_tpu_its_flags_once(machine, generation):
    machine.attach_tpu(generation)
    process.prepare.__wrapped__()
    assert os.environ["LIBTPU_INIT_ARGS"].startswith("--xla_")
    assert os.environ["LIBTPU_INIT_ARGS"] == xla_flags.libtpu_init_args(generation, "")
    assert "XLA_FLAGS" not in os.environ  # A TPU's flag there would abort jaxlib.
    assert adds_nothing()


@pytest.mark.parametrize("spelling", ["--{}=false", "--no{}", "-{}=false", "--{}", "--{} false", "--a=1\n'--{}=0'"])
def test_a_users_flag_wins_in_any_spelling(spelling):
    own = spelling.format(ALL_GATHER)
    merged = xla_flags.libtpu_init_args("v5e", own)
    assert merged.endswith(own)
    assert merged.count(ALL_GATHER) == 1
    assert "--xla_tpu_overlap_compute_collective_tc=true" in merged


def test_a_longer_name_is_another_flag():
    merged = xla_flags.libtpu_init_args("v6e", "--xla_tpu_enable_async_collective_fusion_multiple_steps=false")
    assert "--xla_tpu_enable_async_collective_fusion=true" in merged.split()


def test_a_flag_in_xla_flags_or_in_its_file_wins(machine, tmp_path):
    own = f"--{ALL_GATHER}=false"
    (tmp_path / "flags").write_text(own)
    for value in (own, str(tmp_path / "flags")):
        os.environ["XLA_FLAGS"] = value
        assert xla_flags.for_tpu("v4") == ""


def test_an_unknown_generation_keeps_only_the_users_flags():
    assert xla_flags.libtpu_init_args("v3", "--mine=1") == "--mine=1"


def test_the_switch_adds_none(machine):
    os.environ["BERTGPT_XLA_FLAGS"] = "0"
    machine.attach_tpu("v6e")
    assert adds_nothing()
    assert xla_flags.for_tpu("v6e") == ""


def test_none_are_added_once_the_back_end_is_up(machine, monkeypatch):
    machine.attach_tpu("v6e")
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: True)
    assert adds_nothing()


def test_none_are_added_for_a_process_kept_to_the_cpu(machine):
    machine.attach_tpu("v6e")
    machine.attach_gpu()
    machine.install_plugin("xla_cuda13")
    jax.config.update("jax_platforms", "cpu")
    assert adds_nothing()


def test_a_gpu_gets_flags_only_if_cuda_will_use_it(machine):
    machine.install_plugin("xla_cuda13")
    assert adds_nothing()
    machine.attach_gpu()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert adds_nothing()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
    xla_flags.apply()
    assert os.environ["XLA_FLAGS"] == f"{SCHEDULER}=true --xla_gpu_deterministic_ops=true"


def test_a_gpu_without_the_cuda_plugin_gets_none(machine):
    machine.attach_gpu()
    machine.install_plugin("xla_rocm7")
    assert adds_nothing()


def test_a_users_gpu_flag_or_file_is_left_alone(machine, tmp_path):
    machine.attach_gpu()
    machine.install_plugin("xla_cuda12")
    (tmp_path / "flags").touch()
    for value in (f"{SCHEDULER}=false", str(tmp_path / "flags")):
        os.environ["XLA_FLAGS"] = value
        assert adds_nothing()


@pytest.mark.slow
def test_jaxlib_accepts_the_gpu_flags_and_reads_them_after_import():
    def start_with(flags):
        code = f"import os, jax; os.environ['XLA_FLAGS'] = {flags!r}; jax.numpy.ones(1)"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    ours = " ".join(f"--{name}={value}" for name, value in xla_flags.GPU_FLAGS.items())
    assert start_with(ours).returncode == 0
    assert "Unknown flag" in start_with("--xla_no_such_flag=true").stderr
