"""A stand-in for Google Cloud, which behaves as its documentation says. A TPU's hosts are local processes."""
