"""The Triton kernels. Outside this package, only `server.tuning` imports Triton."""
