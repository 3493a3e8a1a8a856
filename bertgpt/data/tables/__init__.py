"""Labelled files (CSV, TSV, JSON, Parquet, CoNLL), read into named columns."""
