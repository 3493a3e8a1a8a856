"""Experiments: sweeps over variants and seeds, significance tests, scaling laws and reports."""
