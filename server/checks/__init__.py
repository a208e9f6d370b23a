"""What guards against silent errors: the self-check at start, and `mlaserve verify`."""
