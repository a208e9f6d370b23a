"""Users' JSON schemas: reading them, relaxing them to what a grammar can enforce, and checking replies against them.

Each of these can take exponential time or overflow a native stack, so they run in child processes. The server
imports only `messages` and `sandbox`.
"""
