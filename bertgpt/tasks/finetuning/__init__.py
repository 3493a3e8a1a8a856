"""Tasks that learn from labelled examples."""
