"""Tensors in, tensors out. Knows nothing of models, ranks or requests."""
