"""Sparse attention (DSA), in a layer's order: `keys`, `scores`, `top_k`, then `attention` or `mask`."""
