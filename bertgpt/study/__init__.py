"""Experiments: running them, judging them, and showing the results."""
