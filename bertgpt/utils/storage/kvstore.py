"""A folder as a TensorStore `KvStore`, for concurrent range reads and for compare-and-swap."""

from pathlib import Path
from typing import Any

from bertgpt.utils.storage.links import plain
from bertgpt.utils.storage.paths import is_remote


def key_values(folder: Path) -> Any:
    """Opens the folder as a `KvStore` whose keys are file names."""
    import tensorstore

    return tensorstore.KvStore.open(key_value_spec(folder)).result()


def key_value_spec(folder: Path) -> dict[str, Any]:
    if not is_remote(folder):
        return {"driver": "file", "path": f"{plain(folder)}/"}
    bucket, _, path = f"{folder}/".removeprefix("gs://").partition("/")
    retries = {"max_retries": 8, "initial_delay": "1s", "max_delay": "16s"}  # By default an outage is a long hang.
    return {"driver": "gcs", "bucket": bucket, "path": path, "gcs_request_retries": retries}
