"""The spawner, and the supervisors that it forks. They import little, and only the standard library, to stay small.

For each task, the daemon sends a directory with two descriptors: that directory's lock, already held, and its socket,
already listening. So from before the fork until the supervisor's exit, whoever finds the lock held can connect.
"""
