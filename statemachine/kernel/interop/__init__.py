"""Lets an app use ordinary Python types: dataclasses, named tuples, pydantic models and its own exceptions.

`checks.py` decides which annotations a command or a query may have, `models.py` encodes pydantic models,
`pydantic_schema.py` describes a `Record` to pydantic, and `app_errors.py` sends an app's errors to its callers. Each is
imported on first use, and only `pydantic_schema.py`, which pydantic itself calls, imports pydantic.
"""
