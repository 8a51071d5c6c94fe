"""What the ledger asks of a warehouse."""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal, Protocol

from runner.sql import Name


@dataclass(frozen=True)
class Description:
    """One table, view or routine, as it is now. The digests are compared for equality, never against a clock."""

    kind: Literal["table", "view", "routine", "missing"]
    # For a view or a routine, its definition alone. With `doubt`, it is the best that could be had.
    stamp: str
    columns: str = ""
    # Its rows alone, as far as they can be told: a statement that changes no row leaves this as it was.
    content: str = ""
    rows: int | None = None
    # Why an equal stamp does not show that it is unchanged, to follow its name: "has a streaming buffer".
    doubt: str | None = None
    # The query of a view, or the body of a SQL routine as a query.
    sql: str | None = None


class Catalog(Protocol):
    """Called from any thread, with or without a dbt connection open there.

    No method raises for a fault of the warehouse: an error or a denial is a `doubt`, or None.
    """

    # sqlglot's name for the dialect.
    dialect: str

    def resolve(self, name: Name, within: Name | None = None) -> Name:
        """The one full spelling of a name. `within` is the view or routine in whose definition it stands."""

    def table(self, name: Name, count_rows: bool) -> Description:
        """With `count_rows`, rows that the metadata may not show yet are in `rows`, `content` and `stamp` too."""

    def routine(self, name: Name) -> Description: ...

    def today(self, zone: str) -> str | None:
        """The warehouse's own `current_date`, in that zone or with "" in its default one."""


MISSING = Description("missing", "missing")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def unknown(kind: Literal["table", "routine"], doubt: str) -> Description:
    """Nothing could be had, not even whether it exists."""
    return Description(kind, "", doubt=doubt)


def unchecked(error: BaseException | str) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"could not be checked: {first_line or type(error).__name__}"
