"""The manager's side of its runners' sessions: it assigns runners to gateways, and forwards their reports.

Read `sessions.py` first. These modules may import the rest of `replica` except `member.py`, which wires them together,
and the layers below `replica`.
"""
