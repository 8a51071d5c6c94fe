"""A warehouse, as someone outside dbt fills, changes and reads it. This one is a DuckDB file."""

import contextlib
import shutil
from dataclasses import dataclass

import duckdb

from tests.twin.kinds import DATED
from tests.twin.project import DAYS, EVENTS, LANDING, SOURCES, date_of

# A snapshot's times, and the digest that is made from them, differ between any two runs.
_TIMES = ("dbt_scd_id", "dbt_updated_at", "dbt_valid_from")
_RELATIONS = """
select schema_name, table_name, 'table', comment from duckdb_tables() union all
select schema_name, view_name, 'view', comment from duckdb_views() where not internal
"""


def first_tables(project):
    """Only those that the project can use, since each is read after every event."""
    uses = {part for node in project.nodes.values() for part in (node.kind, *node.uses, *node.hooks)}
    rows = " union all ".join(f"select {n} as id, {n * 10} as amount, 'r' as label" for n in range(1, 6))
    tables = dict.fromkeys((*SOURCES, LANDING), rows) | {
        "rates": "select 1 as amount",
        "alarms": "select 1 as id limit 0",
    }
    tables |= {"inbox": f"{rows} limit 0"} if project.loader else {}
    tables |= {"mark": "select 0 as id"} if "marked" in uses else {}
    tables |= {"served": "select 't' as label"} if "log" in uses else {}
    tables |= {shard(day): "select 1 as amount" for day in range(1, DAYS + 1) if "shard" in uses}
    yield from (f"create table raw.{name} as {query}" for name, query in tables.items())
    if "outside_view" in uses:
        yield "create view raw.inner_rates as select amount from raw.rates"
        yield "create view raw.outer_rates as select amount from raw.inner_rates"
    if uses & {"routine", "unit_routine"}:
        yield from ("create macro raw.fee(id) as id + 1", "create macro raw.vat(x) as x")
    if uses & {*DATED}:
        yield f"create table raw.{EVENTS} (id int, amount int, label text, seen_at timestamptz)"
        yield from map(new_day, range(1, project.first_today + 1))


def shard(day):
    return f"shard_{date_of(day):%Y%m%d}"


def new_day(day):
    return f"insert into raw.{EVENTS} values ({day}, {day}, 'e', '{date_of(day)} 00:00:00+00')"


@dataclass(frozen=True)
class Content:
    kind: str
    comment: str | None
    columns: list[str]
    rows: list[tuple]

    @classmethod
    def of(cls, kind, comment, columns, rows):
        if "dbt_valid_to" in columns:
            at = columns.index("dbt_valid_to")
            rows = [(*row[:at], row[at] is None, *row[at + 1 :]) for row in rows]
        return cls(kind, comment, columns, rows).without(*_TIMES)

    def column(self, name):
        return [row[self.columns.index(name)] for row in self.rows]

    def without(self, *names):
        kept = [at for at, column in enumerate(self.columns) if column not in names]
        rows = sorted((tuple(row[at] for at in kept) for row in self.rows), key=repr)
        return Content(self.kind, self.comment, [self.columns[at] for at in kept], rows)


@contextlib.contextmanager
def duckdb_pair(folder):
    yield DuckDb(folder / "real"), DuckDb(folder / "twin")


class DuckDb:
    def __init__(self, folder):
        folder.mkdir()
        self._path = folder / "warehouse.duckdb"
        self.env = {"DBT_DUCKDB_PATH": str(self._path)}
        with duckdb.connect() as connection:
            # Small blocks keep the many copies cheap.
            connection.execute(f"attach '{self._path}' (block_size 16384)")
        self.execute("create schema raw", "create schema marts")

    def execute(self, *statements):
        if statements:
            with duckdb.connect(self._path) as connection:
                connection.execute(";".join(statements))

    def copy_to(self, other):
        for suffix in (".duckdb.wal", ".duckdb"):
            other._path.with_suffix(suffix).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(self._path.with_suffix(suffix), other._path.with_suffix(suffix))

    def read(self):
        """Every table and view, by its name: `n1`, or `raw.orders`. dbt's scratch tables are left out."""
        with duckdb.connect(self._path) as connection:
            return {
                f"{schema}.{name}".removeprefix("marts."): _content(connection, f"{schema}.{name}", kind, comment)
                for schema, name, kind, comment in connection.execute(_RELATIONS).fetchall()
                if "__dbt_" not in name
            }


def _content(connection, name, kind, comment):
    try:
        result = connection.execute(f"from {name}")
        return Content.of(kind, comment, [column[0] for column in result.description], result.fetchall())
    except duckdb.Error:
        # A view of a table that is gone.
        return Content(kind, comment, [], [])
