"""Bytes between machines: addresses, certificates, frames, and TLS, Unix and in-memory links."""
