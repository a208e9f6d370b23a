"""A rank's process: it picks a device, starts and checks a runner, and feeds it plans."""
