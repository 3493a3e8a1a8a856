"""The routes by which a launch gets a TPU."""

from bertgpt.cloud.backends.backend import Backend, Phase, State
from bertgpt.cloud.backends.compute import Compute
from bertgpt.cloud.backends.gke import Gke
from bertgpt.cloud.backends.tpu_api import Existing, Queued

__all__ = ["BACKENDS", "Backend", "Compute", "Existing", "Gke", "Phase", "Queued", "State"]

BACKENDS: dict[str, type[Backend]] = {backend.via: backend for backend in (Queued, Existing, Compute, Gke)}
