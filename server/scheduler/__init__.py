"""Decides what every step computes. Runs in its own process, without torch."""
