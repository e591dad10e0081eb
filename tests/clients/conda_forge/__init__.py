"""The clients that come from conda-forge. Only `make test-clients` collects these tests."""
