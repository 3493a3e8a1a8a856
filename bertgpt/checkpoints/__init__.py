"""Models in storage: the run directory, Orbax checkpoints, exports and Hugging Face's format."""
