"""From users' files to the windows of tokens that a step trains on. NumPy only."""
