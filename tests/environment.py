"""The environment variables that every test, and every process that a test starts, runs under."""

import importlib.metadata
import os
import socket

# The user's settings that would change what a test does. Those that say how to reach the hub stay.
_DROPPED_PREFIXES = (
    "BERTGPT_",
    "CLOUDSDK_",
    "CUDA_",
    "DATABRICKS_",
    "FLAX_",
    "FSSPEC_",
    "GCSFS_",
    "GOOGLE_",
    "JAX_",
    "KUBERNETES_",
    "LIBTPU_",
    "MEGASCALE_",
    "MLFLOW_",
    "OMPI_",
    "SLURM_",
    "TENSORSTORE_",
    "TFDS_",
    "TPU_",
    "TTY_",
    "WANDB_",
    "XLA_",
)
_DROPPED_NAMES = (
    "COLUMNS",
    "FORCE_COLOR",
    "HF_DATASETS_OFFLINE",
    "HF_HUB_OFFLINE",
    "MATPLOTLIBRC",
    "MPLBACKEND",
    "NO_COLOR",
    "PYTHONDONTWRITEBYTECODE",  # Each process that a test starts would compile what it imports.
    "PYTHONWARNINGS",
    "TRANSFORMERS_OFFLINE",
)
_CLOSED_PORT = "127.0.0.1:9"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def settle(emulator_port):
    """Call it before JAX, NumPy and the hub's client are imported, since they read their variables then."""
    _drop_users_settings()
    _keep_google_on_loopback(emulator_port)
    _keep_trackers_on_loopback()
    os.environ["JAX_PLATFORMS"] = "cpu"
    _use_one_thread()
    if os.environ.get("BERTGPT_TEST_QUICK_COMPILE"):
        _compile_quickly()


def _drop_users_settings():
    for name in list(os.environ):
        is_setting = name.startswith(_DROPPED_PREFIXES) or name in _DROPPED_NAMES
        if is_setting and not name.startswith("BERTGPT_TEST_"):
            del os.environ[name]


def _keep_google_on_loopback(emulator_port):
    """No client looks for a metadata server or uses the user's credentials, and gs:// goes to the emulator."""
    emulator = f"http://127.0.0.1:{emulator_port}"
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        NO_GCE_CHECK="true",
        GCE_METADATA_ROOT=_CLOSED_PORT,
        GCE_METADATA_HOST=_CLOSED_PORT,
        GCE_METADATA_IP=_CLOSED_PORT,
        CLOUDSDK_CONFIG=os.devnull,
        GOOGLE_APPLICATION_CREDENTIALS="",
        STORAGE_EMULATOR_HOST=emulator,
        TENSORSTORE_GCS_HTTP_URL=emulator,
        TENSORSTORE_GCS_BACKEND="gcs",
        GCSFS_NO_TELEMETRY="1",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        FSSPEC_GCS_TOKEN="anon",
    )
    without_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{without_proxy},127.0.0.1"))


def _keep_trackers_on_loopback():
    """W&B and MLflow send no telemetry, look for no metadata server, and find none of the user's credentials."""
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true",
        NETRC=os.devnull,  # Where `wandb login` keeps its key.
        WANDB_BASE_URL=f"http://{_CLOSED_PORT}",
        WANDB_ERROR_REPORTING="false",
        WANDB_X_DISABLE_MACHINE_INFO="true",
        WANDB_X_DISABLE_META="true",
        WANDB_X_DISABLE_STATS="true",
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=f"http://{_CLOSED_PORT}",
    )


def _use_one_thread():
    """Idle threads spin at the other workers' expense, and the number of threads decides how sums round."""
    for name in ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"


def _compile_quickly():
    """Compiling is most of a small test's time. This quarters it."""
    flags = ["--xla_backend_optimization_level=0"]
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags)
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Lowering then records no Python stack for each operation.
