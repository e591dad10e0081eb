"""Alerts: telling a job's owner, by a webhook or a command, that a run has failed or that a service is in trouble.

The command in which something happens also stores the duty to report it, so an election loses no alert. Each attempt
to deliver an alert is a job of one task, which belongs to the same owner and is placed by the same rules as any other.

Read `records.py` first, and then follow an alert:

- `rules.py`: a job's `notify`, as it is stored.
- `triggers.py`: what the reconcilers and the schedules call when something happens.
- `pipelines.py`: passes the endings of a pipeline's stages on to its head.
- `queue.py`: stores an alert for each matching rule, and merges and paces those of a storm.
- `delivery.py`: starts attempts, retries them, and gives up.
- `document.py`: what a receiver is sent. `views.py`: what users are shown.
"""
