"""A deterministic simulator that runs the real engine, replica and model on a virtual clock."""
