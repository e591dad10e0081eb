"""Programs that were written for etcd, run unchanged against three managers, through kills of the leader."""
