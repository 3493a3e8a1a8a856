"""Hugging Face checkpoints, in and out, with neither torch nor `transformers`."""
