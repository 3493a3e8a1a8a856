"""Training: what a config means (`job/`), the step, the optimizer and its schedule, the loop, and resuming."""
