"""A run's batches, each a pure function of seed and step: from a corpus, or from labelled examples."""
