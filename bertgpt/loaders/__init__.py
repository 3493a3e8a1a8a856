"""Data loaders. A step's batch is a pure function of the seed and the step, from a corpus or from labelled examples."""
