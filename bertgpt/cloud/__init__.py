"""Cloud TPU: planning a run without one, and launching it."""
