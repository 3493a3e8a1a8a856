"""Plumbing that knows nothing of models: errors, the console, storage, locks, signals and users' Python files."""
