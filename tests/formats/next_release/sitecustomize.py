"""Python runs this at start when its folder is on PYTHONPATH. It turns this release into the next."""

import second_put

from statemachine import version

version.VERSION += ".next"
second_put.kv.app.command(version=2)(second_put.put)
