"""The replicated part of the file store, which keeps large shipped files on the managers' disks, outside the log.

Read `manifest.py` first, for how files are split into blocks. `sets.py` records which managers hold which files, and
`views.py` reports on them. The blocks themselves are kept by `replica/files/`, and sent and read by `client/files/`.
"""
