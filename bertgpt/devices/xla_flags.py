"""Compiler flags for each accelerator, which mostly overlap communication with computation.

They are those that MaxText's recipes for dense models have in common on each generation. An unknown flag aborts the
process, so none is here that only one recipe uses. A user's own flag always wins, and BERTGPT_XLA_FLAGS=0 adds none.
"""

import importlib.util
import os
import pkgutil
import re
from pathlib import Path

import jax
from jax._src import hardware_utils, xla_bridge

# FSDP gathers the next weights while the present ones are in use.
_OVERLAP_ALL_GATHER = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
# The gradients' all-reduce across slices runs during the backward pass.
_OVERLAP_DATA_PARALLEL = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
# Collectives run on the SparseCores, which leaves the TensorCores to the matmuls.
_SPARSE_CORE_COLLECTIVES = {
    "xla_tpu_enable_sparse_core_collective_offload_all_gather": "true",
    "xla_tpu_enable_sparse_core_collective_offload_2d_all_gather": "true",
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "true",
    "xla_tpu_enable_sparse_core_collective_offload_reduce_scatter": "true",
    "xla_tpu_use_tc_device_shape_on_sc": "true",
    "xla_sc_disable_megacore_partitioning": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "false",  # A collective is fused or offloaded, not both.
}

TPU_FLAGS: dict[str, dict[str, str]] = {
    "v4": {"xla_enable_async_all_gather": "true"},
    "v5e": {**_OVERLAP_ALL_GATHER, **_OVERLAP_DATA_PARALLEL},
    "v5p": {**_OVERLAP_ALL_GATHER, **_OVERLAP_DATA_PARALLEL},
    "v6e": {**_OVERLAP_ALL_GATHER, "xla_tpu_scoped_vmem_limit_kib": "98304"},
    "tpu7x": {
        **_SPARSE_CORE_COLLECTIVES,
        "xla_tpu_scoped_vmem_limit_kib": "65536",
        "xla_tpu_bf16_emission_mode": "NATIVE_EMISSION",
    },
}
GPU_FLAGS = {"xla_gpu_enable_latency_hiding_scheduler": "true"}


def apply() -> None:
    """Adds the flags for this machine to the environment, where the back end reads them as it starts."""
    if not _is_enabled() or xla_bridge.backends_are_initialized():
        return
    generation = _tpu_generation()
    if generation and _may_use("tpu"):
        os.environ["LIBTPU_INIT_ARGS"] = for_tpu(generation)
    elif _will_use_cuda() and not _xla_flags_file():  # XLA_FLAGS cannot hold both flags and a file's name.
        os.environ["XLA_FLAGS"] = _merge(GPU_FLAGS, os.environ.get("XLA_FLAGS", ""))


def for_tpu(generation: str) -> str:
    """The LIBTPU_INIT_ARGS that training on that generation would have, given this process's environment."""
    user_args = os.environ.get("LIBTPU_INIT_ARGS", "")
    if not _is_enabled():
        return user_args
    file = _xla_flags_file()
    user_xla_flags = file.read_text(encoding="utf-8") if file else os.environ.get("XLA_FLAGS", "")
    return libtpu_init_args(generation, user_args, user_xla_flags)


def libtpu_init_args(generation: str, user_args: str, user_xla_flags: str = "") -> str:
    """The whole of LIBTPU_INIT_ARGS: each of our flags that the user has not set, and then `user_args`."""
    return _merge(TPU_FLAGS.get(generation, {}), user_args, user_xla_flags)


def _merge(defaults: dict[str, str], user_flags: str, user_flags_elsewhere: str = "") -> str:
    set_by_user = _flag_names(user_flags) | _flag_names(user_flags_elsewhere)
    added = [f"--{name}={value}" for name, value in defaults.items() if name not in set_by_user]
    return " ".join([*added, user_flags]).strip()  # The last one counts, so a user's --flagfile wins too.


def _flag_names(flags: str) -> set[str]:
    """The name of every flag, in any spelling: `--name=value`, `--name value`, `-name` or `--noname`."""
    names = re.findall(r"""(?:^|\s)["']?-+(?:no[-_]?)?([\w-]+)""", flags)
    return {name.replace("-", "_") for name in names}


def _xla_flags_file() -> Path | None:
    """The file of flags that XLA_FLAGS names, if it names one."""
    value = os.environ.get("XLA_FLAGS", "")
    return Path(value) if os.path.isfile(value) else None


def _is_enabled() -> bool:
    return os.environ.get("BERTGPT_XLA_FLAGS") != "0"


def _tpu_generation() -> str | None:
    """The attached TPU's generation. Reading the PCI bus needs neither the back end nor the metadata server."""
    _, version = hardware_utils.num_available_tpu_chips_and_device_id()
    return None if version is None else version.name


def _may_use(platform: str) -> bool:
    allowed = jax.config.jax_platforms  # type: ignore[attr-defined]
    return not allowed or platform in allowed.split(",")


def _will_use_cuda() -> bool:
    allowed = _may_use("cuda") or _may_use("gpu")
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return allowed and not hidden and hardware_utils.has_visible_nvidia_gpu() and _has_cuda_plugin()


def _has_cuda_plugin() -> bool:
    plugins = importlib.util.find_spec("jax_plugins")
    if plugins is None:
        return False
    modules = pkgutil.iter_modules(plugins.submodule_search_locations)
    return any(module.name.startswith("xla_cuda") for module in modules)
