"""Containers. containerd pulls images and keeps snapshots, CNI gives addresses, and the task's supervisor runs runc.

So a container is its supervisor's child, as a process is: it is fenced, adopted and logged in the same way, and it
outlives both the daemon and containerd.
"""
