"""The container driver. containerd pulls images and keeps snapshots, CNI assigns addresses, and runc runs containers.

The task's supervisor runs runc, so a container is its supervisor's child, as a process is. It is fenced, adopted and
logged in the same way, and it outlives both the daemon and containerd.

Read `driver.py` first. This folder may import whatever `drivers/` may.
"""
