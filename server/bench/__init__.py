"""A load generator for any OpenAI-compatible server. Imports no torch."""
