"""Gluon kernels for Hopper, each behind a portable one. They choose layouts and overlap matrix instructions."""
