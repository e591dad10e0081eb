"""`cluster.apps`: what the managers' apps hold, for operators and developers."""

from collections.abc import AsyncGenerator, Generator

from statemachine.client.api.base import Api
from statemachine.client.sync import Blocking, iterate
from statemachine.kernel.public import public
from statemachine.model.apps import views
from statemachine.model.apps.views import TableInfo, TableRow
from statemachine.protocol.requests.logs import CommandInfo, ListAppCommands


@public
class AsyncApps(Api):
    """Shows the tables, rows and commands of the managers' apps. The caller does not need the apps' code."""

    async def tables(self) -> list[TableInfo]:
        """Return each table, with its versions and its number of rows."""
        return await self._caller.read(views.tables)

    async def rows(self, table: str) -> AsyncGenerator[TableRow, None]:
        """Yield a table's rows in order of key. They are read in pages, and so are not all from one moment."""
        page, start = await self._caller.read(views.rows, table, None)
        while page:
            for row in page:
                yield row
            page, start = await self._caller.read(views.rows, table, start) if start else ([], None)

    async def commands(self) -> list[CommandInfo]:
        """Return each version of each command, with the managers that lack it and those whose logs still need it."""
        return await self._caller.request(ListAppCommands())


@public
class Apps(Blocking[AsyncApps]):
    """The blocking form of `AsyncApps`."""

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncApps`.

    def tables(self) -> list[TableInfo]:
        """Return each table, with its versions and its number of rows."""
        return self._runner.run(lambda: self._inner.tables())

    def rows(self, table: str) -> Generator[TableRow, None, None]:
        """Yield a table's rows in order of key. They are read in pages, and so are not all from one moment."""
        return iterate(self._runner, self._inner.rows(table))

    def commands(self) -> list[CommandInfo]:
        """Return each version of each command, with the managers that lack it and those whose logs still need it."""
        return self._runner.run(lambda: self._inner.commands())
