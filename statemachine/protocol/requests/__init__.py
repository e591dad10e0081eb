"""The requests of the wire protocol, each with the type of its answer and the role that it requires.

Read `store.py` first, for the requests that read and write the state. Tags and field names are sent on the wire, and
must never change. These modules may import `kernel`, `model`, `transports` and the rest of `protocol`.
"""
