"""What is needed only to apply entries as an earlier release did: in its logs, and beside its managers."""
