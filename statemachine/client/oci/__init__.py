"""Container images in the OCI formats: their documents, reading archives, and pushing to the cluster's registry.

Read `types.py` first. These modules may import `protocol`, `model`, `kernel` and `transports`.
"""
