"""Puts the ledger between dbt's compiling a node and its running it."""

import contextlib
import copy
import functools
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from datetime import datetime
from typing import Any

from dbt.artifacts.schemas.results import RunStatus, TestStatus
from dbt.artifacts.schemas.run import RunResult
from dbt.compilation import Compiler
from dbt.task.run import MicrobatchBatchRunner, MicrobatchModelRunner
from dbt_common.exceptions import DbtRuntimeError

from runner.project.names import TRIGGERS_VARIABLE
from runner.project.node import Rendering, key_of, label_of
from runner.records import Batch, digest
from runner.warehouse.stamps import Thing
from runner.worker.bookkeeper import Bookkeeper
from runner.worker.claims import GivenUp, Turns
from runner.worker.engine.dbt_core.events import Events, as_batch
from runner.worker.engine.dbt_core.patches import patch, require, wrap
from runner.worker.engine.dbt_core.rehearsal import rehearse
from runner.worker.engine.dbt_core.relations import RelationCache
from runner.worker.engine.dbt_core.scope import showing
from runner.worker.observe import Examiner
from runner.worker.visits import BatchVisit, CannotSay, NodeRun, Visit


class LedgerHooks:
    def __init__(
        self, task: Any, keeper: Bookkeeper, events: Events, relations: RelationCache, queries: "JinjaQueries"
    ) -> None:
        self._queries = queries
        self._relations = relations
        self._task = task
        self._keeper = keeper
        self._events = events
        self._batch_visits: dict[str, BatchVisit] = {}

    def attend(self, runner: Any, call: Callable[[], Any]) -> tuple[Any, Mapping[str, object]]:
        """Run a node or reuse it. Give dbt's result, and what the ledger adds to the runner's."""
        try:
            with self._queries.attending(runner.node.unique_id):
                return self._attend(runner, call)
        except Exception as bug:
            # Raised on one of dbt's threads, it would hang the build.
            self._events.report_bug()
            return _without_running(runner.node, RunStatus.Error, f"dbt-runner itself failed: {bug!r}"), {}

    def _attend(self, runner: Any, call: Callable[[], Any]) -> tuple[Any, Mapping[str, object]]:
        node, keeper = runner.node, self._keeper
        if runner.skip or not keeper.knows(node.unique_id):
            return call(), {}
        self._relations.mend()
        keeper.recall(node.unique_id)
        if why := keeper.reason_to_leave(node.unique_id):
            patch(runner, "compile_and_execute", lambda *_: _without_running(node, RunStatus.NoOp, why))
            return call(), {"why": why}
        if keeper.holds_only_a_sample(node.unique_id):
            self._task.override_refresh(node, True)
        is_batched = isinstance(runner, MicrobatchModelRunner)
        visit = keeper.begin(node.unique_id, is_batched, is_refresh(node, self._task.args))
        began = time.monotonic()
        unserved = visit.unserved_triggers()
        with showing({TRIGGERS_VARIABLE: json.dumps(unserved)} if unserved else {}) as asked:
            wrap(runner, "run", functools.partial(self._decide_and_run, runner, visit, asked))
            result = call()
        billed, referenced = self._events.spent_by(node.unique_id)
        rows = (result.adapter_response or {}).get("rows_affected")
        return result, keeper.end(
            visit, NodeRun(str(result.status), time.monotonic() - began, billed, referenced, rows)
        )

    def usual_seconds(self, nodes: Collection[str]) -> dict[str, float]:
        return self._keeper.usual_seconds(nodes)

    def after_start_hooks(self) -> None:
        self._keeper.after_start_hooks()

    def _compile_batch(self, runner: Any, batch: tuple[datetime, datetime]) -> Any:
        """dbt compiles a microbatch model only batch by batch. One stands for them all."""
        node = copy.deepcopy(runner.node)
        single = MicrobatchBatchRunner(runner.config, runner.adapter, node, 0, 0, 0, {0: batch}, True, True)
        return single.compile(self._task.manifest_for(node))

    def _rendering_of(self, compiled: Any, window: list[tuple[datetime, datetime]]) -> Rendering:
        return rendering_of(compiled, self._task, self._queries.of(compiled), list(map(as_batch, window)))

    def batch_finished(self, result: Any) -> None:
        for batch in result.batch_results.successful if result.batch_results else ():
            self._batch_visits[result.node.unique_id].pay(as_batch(batch))

    def _decide_and_run(
        self,
        runner: Any,
        visit: Visit,
        asked: set[object],
        run: Callable[..., Any],
        node: Any,
        manifest: Any,
    ) -> Any:
        compiled, window = node, []
        if isinstance(visit, BatchVisit):
            window = list(runner.get_batches(node).values())
            compiled = self._compile_batch(runner, window[-1]) if window else node
            visit.replaces = not require(runner, "_is_incremental")(node)
            self._batch_visits[node.unique_id] = visit
        try:
            rendering = self._rendering_of(compiled, window)
            action = visit.decide(replace(rendering, has_read_triggers=TRIGGERS_VARIABLE in asked))
        except GivenUp:
            return _without_running(node, RunStatus.Skipped, "The build ended while it waited for its table")
        except CannotSay as doubt:
            raise DbtRuntimeError(str(doubt)) from None
        self._events.forget_references(node.unique_id)
        if action == "reuse":
            has_warned = visit.earlier and visit.earlier.has_warned
            status = (TestStatus.Warn if has_warned else TestStatus.Pass) if visit.node.is_test else RunStatus.Success
            return _without_running(node, status, f"Reused: {visit.decision and visit.decision.why}")
        if isinstance(visit, BatchVisit):
            due = [tuple(map(datetime.fromisoformat, batch)) for batch in visit.due]
            patch(runner, "get_batches", lambda model: dict(enumerate(due)))
            if visit.is_partial:
                # dbt's first batch would otherwise replace the table, and the earlier batches with it.
                self._task.override_refresh(node, False)
        return run(with_no_rows(node) if action == "finish hooks" else node, manifest)


def _without_running(node: Any, status: Any, message: str) -> Any:
    result = RunResult.from_node(node, status, message)
    result.failures = 0 if isinstance(status, TestStatus) else None
    return result


# Configs that dbt pastes into a statement.
_EXPRESSIONS = ("incremental_predicates", "predicates", "partitions", "updated_at", "unique_key", "fail_calc")
_CONDITIONS = ("warn_if", "error_if")
_MERGE_RULES = ("merge_clauses", "merge_update_set_expressions", "merge_update_condition", "merge_insert_condition")


def is_refresh(node: Any, flags: Any) -> bool:
    own = node.config.get("full_refresh")
    is_table = str(node.resource_type) in ("model", "seed")
    return is_table and bool(flags.FULL_REFRESH if own is None else own)


def rendering_of(node: Any, task: Any, queries: list[str], window: list[Batch]) -> Rendering:
    config, flags = node.config, task.args
    code = getattr(node, "compiled_code", None) if getattr(node, "language", None) == "sql" else None
    hooks = [hook.sql for hook in (*config.get("pre_hook", ()), *config.get("post_hook", ()))]
    rehearsed = rehearse(task.config, task.manifest, node, hooks)
    pieces = [piece for name in _EXPRESSIONS for piece in _as_list(config.get(name))]
    pieces += [f"0 {config.get(name)}" for name in _CONDITIONS if config.get(name) not in (None, "!= 0")]
    backfill = [getattr(flags, name, None) for name in ("EVENT_TIME_START", "EVENT_TIME_END")]
    return Rendering(
        sql=";\n".join(filter(None, [(config.get("sql_header") or "").strip().rstrip(";"), code])),
        hooks=rehearsed.statements,
        are_hooks_known=rehearsed.is_exact,
        expressions=[f"select {piece}" for piece in pieces if not piece.isidentifier() and piece != "count(*)"],
        queries=queries,
        reads_itself="_dbt_max_partition" in (code or "") or any(map(config.get, _MERGE_RULES)),
        is_refresh=is_refresh(node, flags),
        backfill=digest(backfill) if window and any(backfill) else "",
        window=window,
    )


def _as_list(value: object) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else [str(value)] if value else []


def with_no_rows(node: Any) -> Any:
    """A copy of an incremental model that adds nothing, so that dbt runs only what follows its rows."""
    empty = copy.deepcopy(node)
    empty.config.pre_hook = []
    source = f"(\n{node.compiled_code}\n)" if node.language == "sql" else node.relation_name
    empty.language, empty.compiled_code = "sql", f"select * from {source} as added_already where false limit 0"
    return empty


# The node whose turn it is, and the queries of the one being compiled: that node or one of its ephemeral models.
_attended: ContextVar[str | None] = ContextVar("attended", default=None)
_queries: ContextVar[list[str] | None] = ContextVar("queries", default=None)


class JinjaQueries:
    def __init__(self, adapter: Any, examiner: Examiner, turns: Turns, relations: RelationCache) -> None:
        self._examiner = examiner
        self._turns = turns
        self._relations = relations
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
        self._await(lambda: self._examiner.read_by(str(sql)))
        return execute(sql, *args, **named)

    def _get_relation(self, get: Callable[..., Any], database: str, schema: str, identifier: str) -> Any:
        self._await(lambda: self._table(database, schema, identifier))
        return get(database, schema, identifier)

    def _get_columns(self, get: Callable[..., Any], relation: Any) -> Any:
        self._await(
            lambda: self._table(*(getattr(relation, part, "") for part in ("database", "schema", "identifier")))
        )
        return get(relation)

    def _table(self, *parts: str | None) -> list[Thing]:
        name = tuple(str(part) for part in parts if part)
        return [(self._examiner.catalog.resolve(name), False)] if name else []

    def _await(self, things: Callable[[], list[Thing]]) -> None:
        if (node := _attended.get()) and _queries.get() is not None and not self._turns.is_exclusive:
            self._turns.await_inputs(node, {key_of(*thing): label_of(thing[0]) for thing in things()})
            self._relations.mend()
