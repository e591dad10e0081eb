"""Running a node under systemd: the units that raftctl ships, and what logind does to a node at logout.

`system/` and `user/` hold the units' templates, which `units.py` fills in.
"""
