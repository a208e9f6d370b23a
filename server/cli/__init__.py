"""The `mlaserve` command."""
