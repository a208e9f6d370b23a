"""Architectures, weight formats, checkpoints and the rank mesh. Knows nothing of HTTP or scheduling."""
