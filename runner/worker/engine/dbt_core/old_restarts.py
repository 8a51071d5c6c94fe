"""In a pull request, a table that builds on itself starts from production's, and never from an earlier push's."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from dbt.task.run import MicrobatchModelRunner
from dbt_common.events.contextvars import log_contextvars
from dbt_common.exceptions import DbtBaseException

from runner.project.node import Rendering
from runner.warehouse.duckdb import literal
from runner.worker.engine.dbt_core.moving import Move
from runner.worker.engine.dbt_core.old_write_guard import WriteGuard
from runner.worker.engine.dbt_core.patches import patch
from runner.worker.engine.dbt_core.runner import LedgerHooks

_HEAD = re.compile(r'^(?:"[^"]*"|[^"(])*')


class RestartingHooks(LedgerHooks):
    def __init__(self, *parts: Any, restarts: Mapping[str, Move | None], guard: WriteGuard) -> None:
        """A node with no `Move` starts from nothing."""
        super().__init__(*parts)
        self._restarts = restarts
        self._guard = guard

    def _attend(self, runner: Any, call: Callable[[], Any]) -> tuple[Any, Mapping[str, object]]:
        node = runner.node
        if node.unique_id in self._restarts and not runner.skip:
            try:
                with log_contextvars(node_info=node.node_info), runner.adapter.connection_named(node.unique_id, node):
                    if not self._is_current(runner):
                        self._keeper.discard(node.unique_id)
                        self._restart(runner.adapter, node, self._restarts[node.unique_id])
            except DbtBaseException as error:
                patch(runner, "compile_and_execute", _raising(error))
                return call(), {}
        return super()._attend(runner, call)

    def _is_current(self, runner: Any) -> bool:
        """It is compiled on the side, since its Jinja must see the table that it will really start from."""
        if not self._keeper.has_build(runner.node.unique_id):
            return False
        probe, window = copy.copy(runner), []
        probe.node = copy.deepcopy(runner.node)
        try:
            if isinstance(runner, MicrobatchModelRunner) and (window := list(probe.get_batches(probe.node).values())):
                compiled = self._compile_batch(probe, window[-1])
            else:
                compiled = type(runner).compile(probe, self._task.manifest_for(probe.node))
        except DbtBaseException:
            return False
        return self._keeper.would_reuse(compiled.unique_id, self._rendering_of(compiled, window))

    def _rendering_of(self, compiled: Any, window: list[tuple[datetime, datetime]]) -> Rendering:
        """A statement that is never sent is no reason to build again."""
        whole = super()._rendering_of(compiled, window)
        try:
            hooks, queries = ([self._guard.sendable(sql) for sql in part] for part in (whole.hooks, whole.queries))
        except DbtBaseException:
            return whole
        return replace(whole, hooks=hooks, queries=queries)

    def _restart(self, adapter: Any, node: Any, move: Move | None) -> None:
        if earlier := adapter.get_relation(node.database, node.schema, node.identifier):
            adapter.drop_relation(earlier)
        if move:
            adapter.execute(_copying(adapter, move))
            adapter.cache_added(move.own.incorporate(type="table"))
        if adapter.connections.get_thread_connection().transaction_open:
            adapter.commit_if_has_connection()


def _copying(adapter: Any, move: Move) -> str:
    own, production = move.own, move.production
    if adapter.type() == "bigquery" and move.is_native:
        return f"create table {own} clone {production}"
    if adapter.type() == "duckdb":
        name = ", ".join(
            literal(part.lower()) for part in (production.database, production.schema, production.identifier)
        )
        where = f"(lower(database_name), lower(schema_name), lower(table_name)) = ({name})"
        [(definition,)] = adapter.execute(f"select sql from duckdb_tables() where {where}", fetch=True)[1].rows
        # With its constraints, unless they tie it to something of production's.
        if not re.search(r"REFERENCES|nextval|GENERATED", definition):
            return f"create table {own} {_HEAD.sub('', definition).rstrip(';')}; insert into {own} from {production}"
    return f"create table {own} as select * from {production}"


def _raising(error: Exception) -> Callable[..., None]:
    def fail(*_: object) -> None:
        raise error

    return fail
