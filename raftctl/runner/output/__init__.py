"""Serves the output streams and the result files of this node's tasks to clients. Read `server.py` first.

This folder may import the task directory, the state store, the supervisor's protocol and `statemachine`.
"""
