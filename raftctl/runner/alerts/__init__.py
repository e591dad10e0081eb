"""A node's part in delivering an alert. `launch.py` prepares the task, and `webhook.py` is the program that posts."""
