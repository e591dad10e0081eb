"""Gives a task the Python and the packages that its job's `python` and `pip` fields ask for. Read `driver.py` first.

`environments.py` keeps a node's virtual environments, `build.py` builds one with uv, and `index_settings.py` tells uv
where this machine gets its packages from.
"""
