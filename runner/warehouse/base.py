"""What the runner asks of a warehouse, and what a warehouse asks of dbt's connection to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from runner import records
from runner.protocol import BigQueryTarget
from runner.sql import Name

Kind = Literal["table", "view", "routine", "missing"]
# Gives what may be sent of a statement, or raises `Forbidden`.
Sieve = Callable[[str], str]
# What BigQuery bills at least for each table that a query scans.
LEAST_BILLED = 10 * 2**20


@dataclass(frozen=True)
class Description:
    """One table, view or routine, as it is now. The digests are compared for equality, never against a clock."""

    kind: Kind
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
    # Gives a digest of each of its descriptions, labels and indexes, which its readers do not depend on.
    fittings: Callable[[], frozenset[str]] = field(default=frozenset, compare=False)


MISSING = Description("missing", "missing")


def digest(*parts: object) -> str:
    return records.digest(parts)


def fittings_of(found: Iterable[tuple[object, object]]) -> frozenset[str]:
    """From the place and the value of each, if it has one."""
    return frozenset(digest(place, value)[:10] for place, value in found if value)


def unknown(kind: Kind, doubt: str) -> Description:
    """Nothing could be had, not even whether it exists."""
    return Description(kind, "", doubt=doubt)


def unchecked(error: BaseException | str) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"could not be checked: {first_line or type(error).__name__}"


class Forbidden(Exception):
    """A pull request's check may not send this. The node fails with the message."""


class Connection(Protocol):
    """dbt's connection. Each warehouse uses the methods that bear its name."""

    kind: str
    # The profile's database, if the warehouse has them, and its schema.
    home: Name
    faults: tuple[type[Exception], ...]

    def option(self, name: str) -> Any: ...

    def look_up(self, name: Name, count_rows: bool) -> tuple[Kind, int | None]: ...

    def duckdb_cursor(self) -> AbstractContextManager[Any]:
        """One that nothing else uses."""

    def guard_duckdb(self, sieve: Sieve) -> None: ...

    def bigquery_target(self) -> BigQueryTarget: ...

    def bigquery_credentials(self) -> Any: ...

    def bigquery_scalar(self, sql: str, most_bytes: int | None) -> tuple[Any, dict[str, Any]]:
        """A query's one value, and its job's statistics."""

    def follow_bigquery_jobs(self, labels: Mapping[str, str | None]) -> None: ...

    def guard_bigquery(self, sieve: Sieve, check_request: Callable[[str, str, bytes], None]) -> None: ...


@dataclass(frozen=True)
class DatasetLabel:
    """On a dataset that the runner has made for a pull request. No other is ever dropped."""

    deployment: str
    pull_request: str
    expires: int


class Sandbox(Protocol):
    """What a pull request's check needs of a warehouse."""

    def labels(self) -> dict[str, DatasetLabel | None]:
        """Of each dataset that is named like a pull request's."""

    def put(self, dataset: str, label: DatasetLabel, is_new: bool) -> None: ...

    def drop(self, dataset: str) -> None: ...

    def guard(self, sieve: Sieve, is_own_dataset: Callable[[Name], bool]) -> None:
        """From now on, all that dbt sends goes past these."""

    # A temporary table lasts beyond the script that made it.
    has_sessions: bool

    def fold(self, name: Name) -> Name:
        """So that two spellings of one dataset are equal."""

    def copying(self, source: Name, quoted_source: str, quoted_copy: str, is_native: bool) -> str: ...

    def column_type(self, data_type: str, dtype: str) -> str:
        """Of dbt's two names for a column's type, the one that hides nothing."""

    def quoted(self, column: str) -> str: ...

    def row_as_text(self, columns: Sequence[str]) -> str: ...


class Warehouse(ABC):
    """Called from any thread, with or without a dbt connection open there.

    No stamp raises for a fault of the warehouse: an error or a denial is a `doubt`, or None.
    """

    # sqlglot's name for the dialect.
    dialect: str
    # Runs may use it side by side, each with claims on its own tables.
    is_shared = False
    hashes_rows = False
    # A microbatch batch that gives no rows takes out those that the table had for it.
    empty_batch_erases = True
    # Set if its queries can outlive dbt, so that the supervisor can end them.
    jobs_target: BigQueryTarget | None = None
    sandbox: Sandbox | None = None
    # Besides dbt's version, what shapes a query's result: the adapter's version, and any settings of this process.
    adapter_version: str | None = None
    local_settings: object = None
    # If the database is a file, since two of those can have one name.
    file: Path | None = None

    def begin(self, labels: Mapping[str, str | None]) -> None:  # noqa: B027
        """Before a build's first query."""

    def new_job(self) -> str:
        """An id for a statement that is about to be sent, if the warehouse can say later how it ended."""
        return ""

    def has_landed(self, job: str, table: Name) -> bool | None:
        """Whether the statement with such an id has changed a row of the table. None if that cannot be told."""
        return None

    def row_digest(self, name: Name) -> str:
        """It differs whenever the table's rows do, and if it can, only then. It may cost a scan."""
        return self.table(name, count_rows=True).content

    def hidden_functions(self) -> frozenset[str]:
        """The names of built-in functions in whose place a routine of the user's may be called."""
        return frozenset()

    @abstractmethod
    def resolve(self, name: Name, within: Name | None = None) -> Name:
        """The one full spelling of a name. `within` is the view or routine in whose definition it stands."""

    @abstractmethod
    def table(self, name: Name, count_rows: bool) -> Description:
        """With `count_rows`, rows that the metadata may not show yet are in `rows`, `content` and `stamp` too."""

    @abstractmethod
    def routine(self, name: Name) -> Description: ...

    @abstractmethod
    def today(self, zone: str) -> str | None:
        """The warehouse's own `current_date`, in that zone or with "" in its default one."""


class Invocation(TypedDict):
    """One invocation of dbt, by which its BigQuery jobs are found. The lock stores it."""

    id: str
    # None when its name is a secret. The next run then looks in its own project.
    project: str | None
    location: str | None
    account: NotRequired[str | None]
    # In place of an account that has a secret in its name.
    account_digest: NotRequired[str]
    # The wall times between which it can have started a job.
    since: NotRequired[float]
    until: NotRequired[float]


class Jobs(Protocol):
    """The warehouse's jobs, as the supervisor reaches them without dbt."""

    @property
    def account(self) -> str | None: ...

    def cancel_orphans(self, invocation: Invocation, warn: Callable[[str], None]) -> int: ...

    def cancel_jobs(self, invocation: Invocation) -> int: ...
