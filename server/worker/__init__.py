"""One process per rank: weights, KV cache, graphs and sampling."""
