"""What the cluster knows about users' apps. `migrations.py` changes the versions in which their tables are stored."""
