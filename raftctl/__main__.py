"""The `raftctl` entry point."""

import gc
import importlib.util
import sys
from pathlib import Path

# Other projects on PyPI install packages with the same import names, which can overwrite or shadow ours.
# For each package: the other project's name, and some text that only our `__init__.py` contains.
_CLASHES = {"statemachine": ("python-statemachine", "connect_async"), "transports": ("transports", "raftctl's")}
_YOUNG_OBJECTS = 20_000
"""The garbage collector's first threshold. At Python's default, it would run many times during a command's imports."""


def _find_package_clash() -> str | None:
    """Return an error message if another project has replaced one of our packages, without importing that package."""
    for package, (project, marker) in _CLASHES.items():
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None or marker.encode() not in Path(spec.origin).read_bytes():
            return (
                f"error: the package `{package}` at {spec and spec.origin} is not raftctl's. "
                f"The project {project} uses the same import name.\n"
                "Install raftctl in a virtual environment without it."
            )
    return None


def main() -> None:
    if clash := _find_package_clash():
        sys.exit(clash)
    gc.disable()  # A short command spends most of its time on imports, which create many objects but no garbage.
    from raftctl.cli.root import main as run

    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.enable()
    try:
        run()
    finally:
        gc.freeze()  # Otherwise Python would search every module for garbage as it exits.


if __name__ == "__main__":
    main()
