"""Collectives between the GPUs of one machine, which write into each other's memory. See docs/multi-gpu.md."""
