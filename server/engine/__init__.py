"""Starts, watches and talks to the scheduler and worker processes."""
