"""The dashboard: pages that are rendered on the server, and served beside the HTTP API."""
