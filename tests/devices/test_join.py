"""`hosts.join` on stand-ins for TPUs and Slurm. JAX's own cluster detection runs, but nothing connects."""

import os
from unittest import mock

import jax
import pytest
from jax._src import distributed, xla_bridge

from bertgpt.devices import hosts
from bertgpt.utils.errors import UserError

SLURM = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_NODELIST": "127.0.0.1",
    "SLURM_NTASKS": "8",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
}


@pytest.fixture(autouse=True)
def jax_calls(monkeypatch):
    """What JAX's distributed module does to its runtime, `_jax`, and to its `config`."""
    calls = mock.Mock()
    monkeypatch.setattr(distributed, "_jax", calls.runtime)
    monkeypatch.setattr(distributed, "config", calls.config)
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(jax, "process_count", lambda: 1)
    outside = {name: value for name, value in os.environ.items() if name.startswith(("GCE_", "TPU_SKIP_MDS"))}
    with mock.patch.dict(os.environ, outside, clear=True):
        yield calls


@pytest.fixture
def back_end_is_up(monkeypatch):
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: True)


def test_a_lone_tpu_whose_back_end_is_up_trains_alone(back_end_is_up):
    os.environ["TPU_ML_PLATFORM"] = "JAX"
    hosts.join()
    assert not jax.distributed.is_initialized()


def test_a_lone_tpu_outside_any_cluster_trains_alone():
    os.environ["TPU_ML_PLATFORM"] = "JAX"
    hosts.join()
    assert not jax.distributed.is_initialized()


@pytest.mark.parametrize("addresses, looks", [("local", False), ("a:8471,b:8471", True)])
def test_a_pod_looks_for_other_hosts_and_kaggle_does_not(monkeypatch, addresses, looks):
    os.environ.update(TPU_ML_PLATFORM="JAX", TPU_PROCESS_ADDRESSES=addresses)
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    hosts.join()
    assert jax.distributed.initialize.called == looks


def test_a_pod_whose_back_end_is_up_is_refused(back_end_is_up, monkeypatch):
    os.environ["TPU_ML_PLATFORM"] = "JAX"
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(UserError, match=r"one of 4 processes.*jax\.distributed\.initialize"):
        hosts.join()


def test_a_slurm_job_whose_back_end_is_up_is_refused(back_end_is_up):
    os.environ.update(SLURM)
    with pytest.raises(UserError, match="one of 8 processes"):
        hosts.join()


def test_a_named_coordinator_is_refused_once_the_back_end_is_up(back_end_is_up):
    with pytest.raises(UserError, match="one of 2 processes"):
        hosts.join("127.0.0.1:1234", 2, 0)


def test_a_job_that_the_user_has_joined_is_left_alone(back_end_is_up):
    os.environ.update(SLURM)
    distributed.global_state.client = mock.Mock()
    hosts.join()


def test_a_task_that_cannot_find_the_others_is_refused():
    os.environ["SLURM_STEP_NUM_TASKS"] = "8"
    with pytest.raises(UserError, match="cannot find the others"):
        hosts.join()


@pytest.mark.parametrize(
    "layout, local_id, variables, expected",
    [
        pytest.param("1(x8)", 0, "CUDA_VISIBLE_DEVICES=0,1,2,3", "all", id="a task for each node"),
        pytest.param("1(x8)", 0, "", "all", id="a task for each node, GPUs not managed"),
        pytest.param("4(x2)", 3, "CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_ON_NODE=4", "3", id="a task for each GPU"),
        pytest.param("4(x2)", 3, "", "3", id="a task for each GPU, GPUs not managed"),
        pytest.param("4(x2)", 3, "CUDA_VISIBLE_DEVICES=3", "0", id="bound to one by a wrapper"),
        pytest.param("4(x2)", 3, "CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=4", "all", id="bound to one by Slurm"),
        pytest.param("2(x4)", 1, "CUDA_VISIBLE_DEVICES=2,3 SLURM_GPUS_ON_NODE=4", "all", id="bound to two"),
        pytest.param("2(x4)", 1, "CUDA_VISIBLE_DEVICES=0,1 SLURM_GPUS_PER_TASK=a100:2", "all", id="two for each task"),
        pytest.param("2(x4)", 1, "CUDA_VISIBLE_DEVICES=0,1 SLURM_GPUS_PER_TASK=1", "1", id="binding turned off"),
        pytest.param("2(x4)", 1, "CUDA_VISIBLE_DEVICES=4,5,6,7 SLURM_GPUS_ON_NODE=4", "2,3", id="two share four"),
        pytest.param("2(x4)", 1, "SLURM_GPUS_ON_NODE=8", "4,5,6,7", id="two share eight, none listed"),
        pytest.param("4,2(x2)", 1, "CUDA_VISIBLE_DEVICES=0,1,2,3", "1", id="uneven nodes"),
        pytest.param("1(x8)", 0, "CUDA_VISIBLE_DEVICES=0,1,2,3 JAX_LOCAL_DEVICE_IDS=1,2", "1,2", id="the user's own"),
    ],
)
def test_the_gpus_of_a_slurm_task(jax_calls, layout, local_id, variables, expected):
    os.environ.update(SLURM, SLURM_STEP_TASKS_PER_NODE=layout, SLURM_LOCALID=str(local_id))
    os.environ.update(variable.split("=") for variable in variables.split())
    hosts.join()
    assert jax.distributed.is_initialized()
    settings = dict(call.args for call in jax_calls.config.update.call_args_list)
    assert settings.get("jax_cuda_visible_devices", "all") == expected
