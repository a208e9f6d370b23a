"""The client side of the HTTP API, for `bench` and `chat`."""
