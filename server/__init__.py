"""Command line, HTTP, scheduler and workers."""
