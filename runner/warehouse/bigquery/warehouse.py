"""Stamps on BigQuery, from its metadata. Only a table that others write costs a query."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError

from runner.clock import Clock
from runner.google.errors import PASSING_REASONS
from runner.project.pull_request import DATASET_PREFIX
from runner.protocol import BigQueryTarget
from runner.sql import Name
from runner.warehouse.base import (
    LEAST_BILLED,
    MISSING,
    Connection,
    Description,
    Warehouse,
    digest,
    fittings_of,
    unchecked,
    unknown,
)
from runner.warehouse.bigquery import doubts
from runner.warehouse.bigquery.client import BigQuery, quoted
from runner.warehouse.bigquery.metadata import Doubt, GoogleMetadata, doubt_about, files_of
from runner.warehouse.bigquery.sandbox import BigQuerySandbox

# Takes a query and the most that it may bill. Gives its one value and its job's statistics, or raises `Doubt`.
Query = Callable[[str, int | None], tuple[Any, dict[str, Any]]]

# The dots in a project such as `example.com:shop` divide nothing.
_DIVIDING_DOT = re.compile(r"\.(?!.*:)")
_COLUMN_PARTS = ("name", "type", "maxLength", "precision", "scale", "collation", "rangeElementType")
_ROUTINE_PARTS = ("routineType", "language", "arguments", "returnType", "returnTableType", "definitionBody")
# Each costs a call, and BigQuery allows 100 a second.
MOST_SHARDS = 4000
_AT_ONCE = 16
# Their hashes must fit in one string.
_MOST_HASHED_ROWS = 1_000_000
_ROW_POLICIES = "has row access policies"


class BigQueryWarehouse(Warehouse):
    dialect = "bigquery"
    is_shared = True
    empty_batch_erases = False
    _connection: Connection

    def __init__(self, target: BigQueryTarget, api: GoogleMetadata, query: Query) -> None:
        self.jobs_target = target
        # It runs the jobs, and so holds whatever they name without a project.
        self._project = target["project"]
        self._api = api
        self._query = query
        # A dataset is linked, or not, for life.
        self._doubt_of_dataset = functools.cache(self._ask_about_dataset)

    @classmethod
    def behind(cls, connection: Connection) -> "BigQueryWarehouse":
        def query(sql: str, most_bytes: int | None) -> tuple[Any, dict[str, Any]]:
            try:
                return connection.bigquery_scalar(sql, most_bytes)
            except (*connection.faults, GoogleAPIError, GoogleAuthError) as error:
                # dbt's own text starts with a line that says only "Database Error".
                message = str(getattr(error, "msg", error))
                needed = "bigquery.jobs.create" if "bigquery.jobs.create" in message else "bigquery.tables.getData"
                raise (
                    doubt_about(message, needed) if "Access Denied" in message else Doubt(unchecked(message))
                ) from None

        target = connection.bigquery_target()
        client = BigQuery(target, Clock(), connection.bigquery_credentials)
        warehouse = cls(target, GoogleMetadata(client), query)
        warehouse.sandbox = BigQuerySandbox(client, connection, target.get("location"))
        warehouse.adapter_version, warehouse._connection = version("dbt-bigquery"), connection
        return warehouse

    def begin(self, labels: Mapping[str, str | None]) -> None:
        self._connection.follow_bigquery_jobs(labels)

    def resolve(self, name: Name, within: Name | None = None) -> Name:
        parts = tuple(_DIVIDING_DOT.split(".".join(name)))
        if len(parts) != 2:
            return parts
        return (within[0] if within and len(within) == 3 else self._project, *parts)

    def table(self, name: Name, count_rows: bool) -> Description:
        if doubt := doubts.doubt_of_name(name):
            return unknown("table", doubt)
        try:
            if name[2].endswith("*"):
                return self._shards(name)
            table = self._api.in_dataset("bigquery.tables.get", *name[:2], "tables", name[2])
        except Doubt as error:
            return unknown("table", str(error))
        if table is None:
            return MISSING
        if name[1].startswith(DATASET_PREFIX) and int(table.get("expirationTime", 0)) / 1000 > time.time() + 86400:
            # Every table of a pull request expires, but this one will outlast the run.
            del table["expirationTime"]
        found = dataclasses.replace(_from_metadata(table), fittings=lambda: fittings_of(_fittings(table)))
        try:
            if table.get("type") == "EXTERNAL" and not found.doubt:
                found = self._with_files(table, found)
            return self._as_source(name, table, found) if count_rows else found
        except Doubt as error:
            return dataclasses.replace(found, doubt=found.doubt or str(error))

    def _shards(self, name: Name) -> Description:
        def describe(shard: str) -> Description:
            table = self._api.in_dataset("bigquery.tables.get", *name[:2], "tables", shard)
            if table is None or table.get("type") not in ("TABLE", "SNAPSHOT"):
                return unknown("table", "is not a plain table")
            # One that has expired is missing from the list.
            table.pop("expirationTime", None)
            return dataclasses.replace(
                found := _from_metadata(table), doubt=found.doubt or doubts.doubt_of_source(table)
            )

        listed = (each["tableReference"]["tableId"] for each in self._api.tables(*name[:2]))
        shards = sorted(itertools.islice((each for each in listed if each.startswith(name[2][:-1])), MOST_SHARDS + 1))
        if not 0 < len(shards) <= MOST_SHARDS:
            raise Doubt(f"has more than {MOST_SHARDS:,} shards" if shards else "matches no table")
        # The newest comes first, since it may be streaming and so spare the other calls.
        found = {shards[-1]: describe(shards[-1])}
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            found |= zip(shards[:-1], pool.map(describe, () if found[shards[-1]].doubt else shards[:-1]), strict=False)
        doubt = next(
            (f"has the shard {shard}, which {each.doubt}" for shard, each in found.items() if each.doubt), None
        )
        stamp, content = (
            digest(shards, [getattr(each, part) for each in found.values()]) for part in ("stamp", "content")
        )
        columns = digest(sorted({each.columns for each in found.values()}))
        return Description("table", stamp, columns, content, doubt=doubt or self._doubt_of_dataset(*name[:2]))

    def row_digest(self, name: Name) -> str:
        found = self.table(name, count_rows=True)
        if found.kind == "table" and not found.doubt and 0 < (found.rows or 0) <= _MOST_HASHED_ROWS:
            hashes = f"select to_hex(md5(to_json_string(dbt_runner_row))) as h from {quoted(name)} as dbt_runner_row"
            with contextlib.suppress(Doubt):
                return str(self._query(f"select to_hex(md5(string_agg(h, '' order by h))) from ({hashes})", None)[0])
        return found.content if found.rows == 0 else found.stamp

    def new_job(self) -> str:
        # A run whose jobs go to another project would not find it, and must not take it for never sent.
        return f"dbt_runner_{digest(self._project)[:8]}_{uuid.uuid4().hex}"

    def has_landed(self, job: str, table: Name) -> bool | None:
        if job.rpartition("_")[0] != self.new_job().rpartition("_")[0]:
            return None
        try:
            location = (self._api.in_dataset("bigquery.datasets.get", *table[:2]) or {}).get("location")
            # A job that failed for a passing reason was run again under the next number.
            tries = (self._api.job(self._project, f"{job}_{number}", location) for number in itertools.count())
            *_, last = None, *itertools.takewhile(bool, tries)
        except Doubt:
            return None
        if last is None:
            return False
        status, statistics = last.get("status", {}), last.get("statistics", {})
        if status.get("state") != "DONE":
            return None
        if status.get("errorResult"):
            return None if int(statistics.get("numChildJobs", 0)) and _may_have_run(status) else False
        return str(statistics.get("query", {}).get("numDmlAffectedRows")) != "0"

    def routine(self, name: Name) -> Description:
        if doubts.doubt_of_name(name):
            return unknown("routine", "is a function that is not known to give the same result each time")
        try:
            routine = self._api.in_dataset("bigquery.routines.get", *name[:2], "routines", name[2])
            if routine is None:
                # It may be built in, as `keys.new_keyset` is.
                return dataclasses.replace(MISSING, doubt="is not a function in any dataset")
            doubt = doubts.doubt_of_routine(routine) or self._doubt_of_dataset(*name[:2])
        except Doubt as error:
            return unknown("routine", str(error))
        stamp, body = digest([routine.get(part) for part in _ROUTINE_PARTS]), routine.get("definitionBody")
        # The body may end in a comment.
        sql = body if routine.get("routineType") == "TABLE_VALUED_FUNCTION" else f"select (\n{body}\n)"
        return Description("routine", stamp, doubt=doubt, sql=None if doubt else sql)

    def today(self, zone: str) -> str | None:
        try:
            return str(self._query(f"select current_date({json.dumps(zone) if zone else ''})", None)[0])
        except Doubt:
            return None

    def _with_files(self, table: dict[str, Any], found: Description) -> Description:
        content = digest(files_of(table.get("externalDataConfiguration", {}), self._api))
        return dataclasses.replace(found, stamp=digest(found.stamp, content), content=content)

    def _as_source(self, name: Name, table: dict[str, Any], found: Description) -> Description:
        if doubt := self._doubt_of_dataset(*name[:2]):
            raise Doubt(doubt)
        doubt = found.doubt or doubts.doubt_of_source(table)
        if is_countable(table):
            # A count is free, unless a row access policy makes it read the policy's columns.
            rows, statistics = self._query(f"select count(*) from {quoted(name)}", LEAST_BILLED)
            found = dataclasses.replace(_stored(table, int(rows)), fittings=found.fittings)
            if statistics.get("rowLevelSecurityStatistics", {}).get("rowLevelSecurityApplied"):
                doubt = doubt or _ROW_POLICIES
        elif not doubt and hides_row_policies(table):
            path = (*name[:2], "tables", name[2], "rowAccessPolicies")
            if (listed := self._api.in_dataset("bigquery.rowAccessPolicies.list", *path)) is None:
                raise Doubt("was dropped while it was checked")
            doubt = _ROW_POLICIES if listed.get("rowAccessPolicies") else None
        return dataclasses.replace(found, doubt=doubt)

    def _ask_about_dataset(self, project: str, dataset: str) -> str | None:
        if (found := self._api.in_dataset("bigquery.datasets.get", project, dataset)) is None:
            raise Doubt("was dropped while it was checked")
        return doubts.doubt_of_dataset(found)


def _may_have_run(status: dict[str, Any]) -> bool:
    """A script keeps what it did before it ended. The rows go in last, so only a stop can have come after them."""
    return status["errorResult"].get("reason") in ("stopped", "timeout", *PASSING_REASONS)


def _fittings(holder: dict[str, Any], place: str = "") -> Iterator[tuple[object, object]]:
    yield from (((place, part), holder.get(part)) for part in ("description", "friendlyName", "policyTags"))
    yield from holder.get("labels", {}).items()
    for field in holder.get("schema", holder).get("fields", []):
        yield from _fittings(field, f"{place}.{field['name']}")


def is_countable(table: dict[str, Any]) -> bool:
    """A count is refused without a required filter, and bills a whole table whose changes must first be merged."""
    is_merged = doubts.may_take_cdc(table) or doubts.may_be_stale(table)
    return table.get("type") in ("TABLE", "SNAPSHOT") and not (_requires_filter(table) or is_merged)


def hides_row_policies(table: dict[str, Any]) -> bool:
    """A count's job tells of them. Without one they must be listed, which roles/bigquery.dataViewer does not allow."""
    if table.get("type") == "EXTERNAL":
        return "connectionId" in table.get("externalDataConfiguration", {})
    return table.get("type") in ("TABLE", "SNAPSHOT") and not is_countable(table)


def _requires_filter(table: dict[str, Any]) -> bool:
    return any(place.get("requirePartitionFilter") for place in (table, table.get("timePartitioning", {})))


def _from_metadata(table: dict[str, Any]) -> Description:
    kind, doubt, columns = table.get("type"), doubts.doubt_of_table(table), _columns(table)
    if kind == "EXTERNAL":
        return Description("table", digest(table.get("externalDataConfiguration"), columns), columns, doubt=doubt)
    if kind not in ("VIEW", "MATERIALIZED_VIEW"):
        return _stored(table, int(table["numRows"]) if "numRows" in table else None)
    view = table.get("view") or table.get("materializedView", {})
    fields = table.get("schema", {}).get("fields", [])
    names = [field["name"] for field in fields] if view.get("useExplicitColumnNames") else None
    sql = view.get("query")
    doubt = doubt or (None if sql else "does not show its definition")
    return Description("view", digest(kind, sql, names), columns, doubt=doubt, sql=sql)


def _stored(table: dict[str, Any], rows: int | None) -> Description:
    """A count that agrees with the metadata gives the stamp that the metadata alone gives."""
    columns, content = _columns(table), digest(rows, table.get("numRows"), table.get("numBytes"))
    stamp = digest(table.get("creationTime"), table.get("lastModifiedTime"), columns, content)
    return Description("table", stamp, columns, content, rows, doubts.doubt_of_table(table))


def _columns(table: dict[str, Any]) -> str:
    def shape(holder: dict[str, Any]) -> list[object]:
        return [
            [*map(field.get, _COLUMN_PARTS), field.get("mode", "NULLABLE"), shape(field)]
            for field in holder.get("fields", [])
        ]

    return digest(shape(table.get("schema", {})))
