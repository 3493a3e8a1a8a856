"""Cloud TPU: planning a run's memory and time without a TPU attached, and launching it."""
