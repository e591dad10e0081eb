"""The built-in features, as deterministic apps on the kernel. One module per noun."""
