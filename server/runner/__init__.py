"""The model runner: one rank's steps, graphs and table of requests."""
