"""What the commands share: common options, argument types, printing, and following jobs.

Read `invocation.py` first. These modules may not import `commands`. Every command loads `invocation`, `printing`,
`usage` and `values`, so those must stay quick to import.
"""
