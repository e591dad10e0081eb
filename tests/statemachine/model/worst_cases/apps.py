"""The worst cases of users' apps."""

from functools import cache

from statemachine.kernel import App, Record
from statemachine.kernel.versions import shapes, stored
from statemachine.model.apps import migrations, views as app_views
from tests.statemachine.kernel.bench import record_with
from tests.statemachine.model.world import World
from tests.statemachine.model.worst_cases.base import case, given


class Seat(Record):
    holder: str


box = App("box")
seats = box.table("seats", Seat, version=2, upgrade={1: lambda row: {"holder": row["who"]}})


@cache
def unmigrated_table():
    """A table whose storage version has just changed."""
    world = World(apps=[box])
    earlier = stored.Schema(1, shapes.shape_of(str, record_with(("who", str))))
    world.call(migrations.declare, "a", migrations.TableSet(((seats.name, earlier),)))
    tx = world.transaction()
    for number in range(5000):
        tx.put(seats, f"seat-{number}", Seat("ada"))
    world.call(migrations.declare, "a", migrations.own_tables(world.view))
    return world


case(migrations.declare, unmigrated_table)(lambda world: ("a", migrations.own_tables(world.view)))
given(migrations.migrate_rows, seats.name, state=unmigrated_table)
given(app_views.tables, state=unmigrated_table)
given(app_views.rows, seats.name, None, state=unmigrated_table)
