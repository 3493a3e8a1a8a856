"""Running a trained model on text: log-probabilities, embeddings and generation."""
