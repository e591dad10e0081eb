"""Every mutation. Each module here lists those of one area in its own `MUTATIONS`."""

from importlib import import_module
from pkgutil import iter_modules

MUTATIONS = [each for area in iter_modules(__path__, f"{__name__}.") for each in import_module(area.name).MUTATIONS]
