"""The daemon: a member and a runner in one process, and how it is started and stopped."""
