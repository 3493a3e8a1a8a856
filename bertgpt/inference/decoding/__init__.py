"""Generating text: greedy decoding, sampling and beam search, all with a KV cache."""
