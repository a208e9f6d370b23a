"""Kimi Delta Attention. `kernels/reference/kda.py` has the contracts, and the state that a layer declares."""
