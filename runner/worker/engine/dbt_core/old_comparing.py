"""Gives the comparison of two tables their columns, their keys and a way to query them."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from dbt.adapters.factory import get_adapter
from dbt_common.events.contextvars import log_contextvars
from dbt_common.exceptions import DbtBaseException

from runner.project.plan import display_name
from runner.project.pull_request import TableChanges
from runner.protocol import LogLine
from runner.records import digest
from runner.worker.ci.comparison import Side, compare
from runner.worker.engine.dbt_core.events import tidy
from runner.worker.engine.dbt_core.moving import Move
from runner.worker.engine.dbt_core.project import DbtProject
from runner.worker.ledger import Line
from runner.worker.observe import Examiner


class Comparer:
    def __init__(self, task: Any, project: DbtProject, examiner: Examiner, line: Line, audit: Collection[str]) -> None:
        self._adapter = get_adapter(task.config)
        self._project = project
        self._examiner = examiner
        self._line = line
        self._audit = sorted(name.lower() for name in audit)

    def compare(self, unique_id: str, move: Move, earlier: TableChanges | None) -> TableChanges | None:
        """None if the pull request has no such table. What an earlier push found stands if nothing has moved."""
        catalog, keys = self._examiner.catalog, self._keys_of(unique_id)
        things = [(catalog.resolve((r.database, r.schema, r.identifier)), False) for r in (move.production, move.own)]
        reach = self._examiner.stamps.reach(things)
        is_new, is_absent = (reach.things[thing].kind == "missing" for thing in things)
        if is_absent:
            return None
        is_steady = not (reach.impurity or reach.zones or any(found.doubt for found in reach.things.values()))
        inputs = digest([[found.stamp for found in reach.things.values()], keys, self._audit]) if is_steady else ""
        if earlier and inputs and earlier.inputs == inputs and not earlier.is_incomplete:
            return earlier
        ask = functools.partial(self._ask, unique_id)
        with (
            log_contextvars(node_info={"unique_id": unique_id}),
            self._adapter.connection_named(f"compare {unique_id}"),
        ):
            try:
                before, after = None if is_new else self._side(move.production), self._side(move.own)
            except DbtBaseException as error:
                self._warn(unique_id, error)
                return TableChanges(is_new=is_new, is_incomplete=True)
            found = compare(before, after, keys, self._audit, catalog.dialect, ask)
        return msgspec.structs.replace(found, inputs=inputs)

    def _side(self, relation: Any) -> Side:
        columns = self._adapter.get_columns_in_relation(relation)
        # dbt-duckdb's `data_type` hides the difference between some types.
        is_bigquery = self._adapter.type() == "bigquery"
        return Side(str(relation), {each.name: each.data_type if is_bigquery else each.dtype for each in columns})

    def _ask(self, unique_id: str, sql: str) -> Sequence[int] | None:
        try:
            return [int(value or 0) for value in self._adapter.execute(sql, fetch=True)[1][0]]
        except DbtBaseException as error:
            self._warn(unique_id, error)
            return None

    def _warn(self, unique_id: str, error: Exception) -> None:
        self._line.send(LogLine("WARNING", f"{display_name(unique_id)} could not be compared. {tidy(str(error))}"))

    def _keys_of(self, unique_id: str) -> list[list[str]]:
        config = self._project.resources[unique_id].config
        key = config.get("unique_key")
        if names := config.get("snapshot_meta_column_names"):
            key = names.dbt_scd_id or "dbt_scd_id"
        return [_columns(each) for each in (key, *self._tested_keys.get(unique_id, ())) if each]

    @functools.cached_property
    def _tested_keys(self) -> Mapping[str, list[Any]]:
        keys: dict[str, list[Any]] = {}
        for _, test in sorted(self._project.resources.items()):
            if (metadata := getattr(test, "test_metadata", None)) and not test.config.get("where"):
                argument = {"unique": "column_name", "unique_combination_of_columns": "combination_of_columns"}
                keys.setdefault(test.attached_node, []).append(metadata.kwargs.get(argument.get(metadata.name)))
        return keys


def _columns(key: Any) -> list[str]:
    """A key that is an expression names no column, and so is passed over."""
    return [re.sub(r"[`\"]", "", name).strip().lower() for name in (key.split(",") if isinstance(key, str) else key)]
