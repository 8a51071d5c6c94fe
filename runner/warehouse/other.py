"""A warehouse that has no stamps. A retry can still tell that a table is gone, or has gained rows."""

from sqlglot import Dialect

from runner.sql import Name
from runner.warehouse.base import Connection, Description, Warehouse, digest, unchecked, unknown

_DOUBT = "is in a warehouse whose tables dbt-runner cannot check"


class OtherWarehouse(Warehouse):
    def __init__(self, connection: Connection) -> None:
        self.dialect = connection.kind if Dialect.get(connection.kind) else ""
        self._connection = connection

    def resolve(self, name: Name, within: Name | None = None) -> Name:
        home = self._connection.home
        return (*home[: max(0, len(home) + 1 - len(name))], *name)

    def table(self, name: Name, count_rows: bool) -> Description:
        try:
            kind, rows = self._connection.look_up(name, count_rows)
        except self._connection.faults as error:
            return unknown("table", unchecked(error))
        return Description(kind, digest(kind, rows), content=digest(rows), rows=rows, doubt=_DOUBT)

    def routine(self, name: Name) -> Description:
        return unknown("routine", _DOUBT)

    def today(self, zone: str) -> str | None:
        return None
