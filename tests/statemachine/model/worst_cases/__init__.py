"""The worst case of every built-in command and query: the largest input and state that the limits allow.

A case is a function that is given a large state, prepares it further if need be, and returns the call's arguments.
`test_bounded_work.py` counts the rows that each call touches, and `make bench ROWS=commands` times it. A command or
query that touches a fixed few rows, whatever its input and the state, can use the default state, `small`.

Read `base.py` first. Each other module adds the cases of one area to `CASES` when it is imported.
"""

from importlib import import_module
from pkgutil import iter_modules

for _area in iter_modules(__path__, f"{__name__}."):
    import_module(_area.name)
