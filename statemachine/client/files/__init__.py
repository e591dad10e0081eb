"""The client's side of the file store: uploading a job's large files, and reading them on a node.

Read `upload.py` first. These modules may import `rpc` and `jobspec`, but not `api`.
"""
