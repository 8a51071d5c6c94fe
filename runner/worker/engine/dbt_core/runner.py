"""Lets the runner decide between dbt's compiling a node and its running it."""

import contextlib
import copy
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from datetime import datetime
from typing import Any

from dbt.artifacts.schemas.results import RunStatus, TestStatus
from dbt.artifacts.schemas.run import RunResult
from dbt.compilation import Compiler
from dbt.task.run import MicrobatchBatchRunner, MicrobatchModelRunner
from dbt_common.events.contextvars import log_contextvars
from dbt_common.exceptions import DbtRuntimeError

from runner.project.names import TRIGGERS_VARIABLE
from runner.project.node import Compiled
from runner.records import Batch, digest
from runner.reuse.currency import Action, Decision
from runner.sql import Name
from runner.worker.claims import GivenUp
from runner.worker.engine.base import Execution, Failure
from runner.worker.engine.dbt_core.events import as_batch, as_failure
from runner.worker.engine.dbt_core.patches import patch, require, wrap
from runner.worker.engine.dbt_core.rehearsal import rehearse, templates_of
from runner.worker.engine.dbt_core.scope import showing

# Configs that dbt pastes into a statement.
_EXPRESSIONS = ("incremental_predicates", "predicates", "partitions", "updated_at", "unique_key", "fail_calc")
_CONDITIONS = ("warn_if", "error_if")
_MERGE_RULES = ("merge_clauses", "merge_update_set_expressions", "merge_update_condition", "merge_insert_condition")
# The node on this thread, and the queries of the one being compiled: that node or one of its ephemeral models.
_attended: ContextVar[str | None] = ContextVar("attended", default=None)
_queries: ContextVar[list[str] | None] = ContextVar("queries", default=None)


class DbtTask:
    """`build` is dbt's task, `runner` its runner of this node, and `call` runs that and gives dbt's result."""

    def __init__(self, build: Any, runner: Any, call: Callable[[], Any]) -> None:
        self._build, self._runner, self._node, self._call = build, runner, runner.node, call
        self._paying = threading.Lock()
        self.unique_id: str = runner.node.unique_id
        self.is_batched = isinstance(runner, MicrobatchModelRunner)
        self.result: Any = None
        self._drops = False

    @property
    def is_refresh(self) -> bool:
        own, is_table = self._node.config.get("full_refresh"), str(self._node.resource_type) in ("model", "seed")
        return self._drops or (is_table and bool(self._build.args.FULL_REFRESH if own is None else own))

    def start_afresh(self) -> None:
        # dbt has no full refresh for a snapshot.
        self._drops = str(self._node.resource_type) == "snapshot"
        self._build.override_refresh(self._node, True)

    def leave(self, why: str) -> None:
        self._end_with(RunStatus.NoOp, why)

    def fail(self, why: str) -> None:
        self._end_with(RunStatus.Error, why)

    def _end_with(self, status: Any, message: str) -> None:
        patch(self._runner, "compile_and_execute", lambda *_: without_running(self._node, status, message))
        self.result = self._call()

    def run(
        self, choose: Callable[[Compiled], Decision], triggers: Sequence[str], on_batch: Callable[[Batch], None]
    ) -> Execution:
        def between(run: Callable[..., Any], node: Any, manifest: Any) -> Any:
            try:
                decision = choose(
                    replace(self._compiled(self._runner, node), has_read_triggers=TRIGGERS_VARIABLE in asked)
                )
            except GivenUp:
                return without_running(node, RunStatus.Skipped, "The build ended while it waited for its table")
            self._build.events.forget_references(self.unique_id)
            return self._act_on(decision, node, lambda chosen: run(chosen, manifest))

        self._on_batch, began = on_batch, time.monotonic()
        with showing({TRIGGERS_VARIABLE: json.dumps(triggers)} if triggers else {}) as asked:
            wrap(self._runner, "run", between)
            self.result = self._call()
        billed, referenced = self._build.events.spent_by(self.unique_id)
        return replace(
            execution_of(self.result), seconds=time.monotonic() - began, bytes_billed=billed, referenced=referenced
        )

    def _act_on(self, decision: Decision, node: Any, run: Callable[[Any], Any]) -> Any:
        if decision.action is Action.FAIL:
            raise DbtRuntimeError(str(decision.reason))
        if decision.reuses:
            passed = TestStatus.Warn if decision.reused and decision.reused.has_warned else TestStatus.Pass
            status = passed if str(node.resource_type) in ("test", "unit_test") else RunStatus.Success
            return without_running(node, status, f"Reused: {decision.reason}")
        if self._drops:
            self._drop_table()
        if self.is_batched:
            due = [tuple(map(datetime.fromisoformat, batch)) for batch in decision.batches]
            patch(self._runner, "get_batches", lambda model: dict(enumerate(due)))
        if decision.keeps_rows:
            # dbt's first batch would otherwise replace the table, and the earlier batches with it.
            self._build.override_refresh(node, False)
        return run(_with_no_rows(node) if decision.action is Action.FINISH_HOOKS else node)

    def batch_finished(self, result: Any) -> None:
        with self._paying:
            for batch in result.batch_results.successful if result.batch_results else ():
                self._on_batch(as_batch(batch))

    def preview(self) -> Compiled | None:
        probe = copy.copy(self._runner)
        node = probe.node = copy.deepcopy(self._node)
        with contextlib.suppress(Failure), self._connected():
            return self._compiled(
                probe, node if self.is_batched else type(probe).compile(probe, self._build.manifest_for(node))
            )
        return None

    def replace_table(self, statement: str | None) -> None:
        adapter, node = self._runner.adapter, self._node
        with self._connected():
            self._drop_table()
            if statement:
                adapter.execute(statement)
                adapter.cache_added(adapter.Relation.create_from(self._runner.config, node).incorporate(type="table"))
            if adapter.connections.get_thread_connection().transaction_open:
                adapter.commit_if_has_connection()

    def _drop_table(self) -> None:
        adapter, node = self._runner.adapter, self._node
        if earlier := adapter.get_relation(node.database, node.schema, node.identifier):
            adapter.drop_relation(earlier)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        node = self._node
        with (
            as_failure(),
            log_contextvars(node_info=node.node_info),
            self._runner.adapter.connection_named(node.unique_id, node),
        ):
            yield

    def _compiled(self, runner: Any, node: Any) -> Compiled:
        """What it would execute, apart from the SQL that dbt's own materializations wrap around it."""
        build, window = self._build, list(runner.get_batches(node).values()) if self.is_batched else []
        replaces = self.is_batched and not require(runner, "_is_incremental")(node)
        if window:
            # dbt compiles a microbatch model only batch by batch. One stands for them all.
            node = copy.deepcopy(runner.node)
            single = MicrobatchBatchRunner(runner.config, runner.adapter, node, 0, 0, 0, {0: window[-1]}, True, True)
            node = single.compile(build.manifest_for(node))
        config, templates = node.config, templates_of(node)
        code = getattr(node, "compiled_code", None) if getattr(node, "language", None) == "sql" else None
        hooks = rehearse(build.config, build.manifest, node, [*templates.pre_hooks, *templates.post_hooks])
        pieces = [piece for name in _EXPRESSIONS for piece in _as_list(config.get(name))]
        pieces += [f"0 {config.get(name)}" for name in _CONDITIONS if config.get(name) not in (None, "!= 0")]
        backfill = [getattr(build.args, name, None) for name in ("EVENT_TIME_START", "EVENT_TIME_END")]
        return Compiled(
            sql=";\n".join(filter(None, [templates.header.strip().rstrip(";"), code])),
            hooks=hooks.statements,
            are_hooks_known=hooks.is_exact,
            expressions=[f"select {piece}" for piece in pieces if not piece.isidentifier() and piece != "count(*)"],
            queries=build.queries.of(node),
            reads_itself="_dbt_max_partition" in (code or "") or any(map(config.get, _MERGE_RULES)),
            is_refresh=self.is_refresh,
            backfill=digest(backfill) if window and any(backfill) else "",
            window=list(map(as_batch, window)),
            replaces=replaces,
        )


def execution_of(result: Any) -> Execution:
    # Any other calculation could give a value from a row.
    is_count = str(result.node.resource_type) == "test" and result.node.config.fail_calc == "count(*)"
    return Execution(
        str(result.status),
        rows_affected=(result.adapter_response or {}).get("rows_affected"),
        message=result.message or "",
        failing_rows=result.failures if is_count else None,
    )


def without_running(node: Any, status: Any, message: str) -> Any:
    result = RunResult.from_node(node, status, message)
    result.failures = 0 if isinstance(status, TestStatus) else None
    return result


def _as_list(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else [str(value)] if value else []


def _with_no_rows(node: Any) -> Any:
    """A copy of an incremental model that adds nothing, so that dbt runs only what follows its rows."""
    empty = copy.deepcopy(node)
    empty.config.pre_hook = []
    source = f"(\n{node.compiled_code}\n)" if node.language == "sql" else node.relation_name
    empty.language, empty.compiled_code = "sql", f"select * from {source} as added_already where false limit 0"
    return empty


class JinjaQueries:
    """What a node's Jinja asks the warehouse as it is compiled. `before` is told the node, and the SQL or the table."""

    def __init__(self, adapter: Any, before: Callable[[str, str, Name], None]) -> None:
        self._before = before
        self._by_node: dict[str, list[str]] = {}
        wrap(Compiler, "_compile_code", self._compile)
        wrap(adapter, "execute", self._execute)
        wrap(adapter, "get_relation", self._get_relation)
        wrap(adapter, "get_columns_in_relation", self._get_columns)

    @contextlib.contextmanager
    def attending(self, unique_id: str) -> Iterator[None]:
        token = _attended.set(unique_id)
        try:
            yield
        finally:
            _attended.reset(token)

    def of(self, node: Any) -> list[str]:
        """dbt compiles an ephemeral model once, for all its readers."""
        holders = [node.unique_id, *(cte.id for cte in getattr(node, "extra_ctes", ()))]
        return [query for holder in holders for query in self._by_node.get(holder, ())]

    def _compile(self, compile_code: Callable[..., Any], compiler: Any, node: Any, *rest: Any) -> Any:
        token = _queries.set(self._by_node.setdefault(node.unique_id, []))
        try:
            return compile_code(compiler, node, *rest)
        finally:
            _queries.reset(token)

    def _execute(self, execute: Callable[..., Any], sql: str, *args: Any, **named: Any) -> Any:
        if (queries := _queries.get()) is not None:
            queries.append(str(sql))
        self._tell(str(sql))
        return execute(sql, *args, **named)

    def _get_relation(self, get: Callable[..., Any], database: str, schema: str, identifier: str) -> Any:
        self._tell("", database, schema, identifier)
        return get(database, schema, identifier)

    def _get_columns(self, get: Callable[..., Any], relation: Any) -> Any:
        self._tell("", *(getattr(relation, part, "") for part in ("database", "schema", "identifier")))
        return get(relation)

    def _tell(self, sql: str, *parts: str | None) -> None:
        if (node := _attended.get()) and _queries.get() is not None:
            self._before(node, sql, tuple(str(part) for part in parts if part))
