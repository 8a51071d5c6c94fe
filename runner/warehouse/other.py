"""A warehouse that has no stamps. A retry can still tell that a table is gone, or has gained rows."""

from collections.abc import Callable
from typing import Literal

from runner.sql import Name
from runner.warehouse.base import Description, digest, unchecked, unknown

# Whether it is there, and its rows if they were asked for.
Found = tuple[Literal["table", "view", "missing"], int | None]
_DOUBT = "is in a warehouse whose tables dbt-runner cannot check"


class OtherCatalog:
    def __init__(
        self, dialect: str, home: Name, look_up: Callable[[Name, bool], Found], faults: tuple[type[Exception], ...]
    ) -> None:
        """`home` is the profile's database, if the warehouse has them, and its schema."""
        self.dialect = dialect
        self._home = home
        self._look_up = look_up
        self._faults = faults

    def resolve(self, name: Name, within: Name | None = None) -> Name:
        lacking = max(0, len(self._home) + 1 - len(name))
        return (*self._home[:lacking], *name)

    def table(self, name: Name, count_rows: bool) -> Description:
        try:
            kind, rows = self._look_up(name, count_rows)
        except self._faults as error:
            return unknown("table", unchecked(error))
        return Description(kind, digest(kind, rows), content=digest(rows), rows=rows, doubt=_DOUBT)

    def routine(self, name: Name) -> Description:
        return unknown("routine", _DOUBT)

    def today(self, zone: str) -> str | None:
        return None
