"""Copies the keys and leases of a running etcd into the cluster. This package needs the extra `etcd`."""
