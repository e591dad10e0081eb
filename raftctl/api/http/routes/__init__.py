"""The handlers of `/v1/`, in one module for each noun. Each calls the client, and each docstring goes into OpenAPI."""
