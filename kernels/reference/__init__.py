"""Plain PyTorch versions of every kernel: the definition of right, and the CPU path."""
