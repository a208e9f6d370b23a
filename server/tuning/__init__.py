"""Kernels outside of serving: `mlaserve compile` and `mlaserve tune`."""
