"""Lets the runner decide between dbt's compiling a node and its running it."""

import contextlib
import copy
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from dbt.artifacts.schemas.results import RunStatus, TestStatus
from dbt.artifacts.schemas.run import RunResult
from dbt.materializations.incremental.microbatch import MicrobatchBuilder
from dbt.task.run import MicrobatchBatchRunner, MicrobatchModelRunner
from dbt_common.events.contextvars import log_contextvars
from dbt_common.exceptions import DbtRuntimeError

from runner.project.names import TRIGGERS_VARIABLE
from runner.project.node import Compiled
from runner.project.reasons import Why
from runner.project.trace import FLAGS
from runner.records import Batch, digest
from runner.reuse.currency import Action, Decision
from runner.worker.claims import GivenUp
from runner.worker.engine.base import Execution, Failure, Scene, Witness
from runner.worker.engine.dbt_core.events import as_batch, as_failure
from runner.worker.engine.dbt_core.patches import patch, require, wrap
from runner.worker.engine.dbt_core.rehearsal import as_list, rehearse, templates_of, with_header
from runner.worker.engine.dbt_core.scope import showing
from runner.worker.engine.dbt_core.tracer import Notes, WouldWrite, hook_key, only_reading, untraced

# Configs that dbt pastes into a statement.
_EXPRESSIONS = ("incremental_predicates", "predicates", "partitions", "updated_at", "unique_key", "fail_calc")
_CONDITIONS = ("warn_if", "error_if")
_MERGE_RULES = ("merge_clauses", "merge_update_set_expressions", "merge_update_condition", "merge_insert_condition")
# Each is compiled for the decision. A longer window is not run twice alike.
_MOST_BATCHES = 100


class DbtTask:
    """`build` is dbt's task, `runner` its runner of this node, and `call` runs that and gives dbt's result."""

    def __init__(self, build: Any, runner: Any, call: Callable[[], Any]) -> None:
        self._build, self._runner, self._node, self._call = build, runner, runner.node, call
        self._paying = threading.Lock()
        # A unit test is compiled as it runs, so its statements are all that shows what it calls.
        self.notes = Notes(is_customised=str(runner.node.resource_type) == "unit_test")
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

    def disown(self, execution: Execution, why: str) -> Execution:
        self.result.status = TestStatus.Error if isinstance(self.result.status, TestStatus) else RunStatus.Error
        self.result.message = why
        return replace(execution, status="error", message=why)

    def _end_with(self, status: Any, message: str) -> None:
        patch(self._runner, "compile_and_execute", lambda *_: without_running(self._node, status, message))
        self.result = self._call()

    def batches_within(self, span: Batch) -> list[Batch]:
        config, (start, end) = self._node.config, map(datetime.fromisoformat, span)
        start = MicrobatchBuilder.truncate_timestamp(max(start, config.begin.replace(tzinfo=UTC)), config.batch_size)
        end = MicrobatchBuilder.ceiling_timestamp(end, config.batch_size)
        builder = MicrobatchBuilder(self._node, True, start, end)
        return list(map(as_batch, builder.build_batches(start, end))) if start < end else []

    def batches_following(self, latest: Batch) -> list[Batch]:
        config = self._node.config
        start = MicrobatchBuilder.offset_timestamp(
            datetime.fromisoformat(latest[0]), config.batch_size, 1 - config.lookback
        )
        return self.batches_within(as_batch((start, datetime.now(UTC))))

    def usual_window(self) -> list[Batch]:
        """Empty for a backfill, or if there is no table to add to."""
        is_usual = not any(self._backfill) and require(self._runner, "_is_incremental")(self._node)
        return list(map(as_batch, self._runner.get_batches(self._node).values())) if is_usual else []

    @property
    def _backfill(self) -> list[object]:
        return [getattr(self._build.args, name, None) for name in ("EVENT_TIME_START", "EVENT_TIME_END")]

    def run(self, choose: Callable[[Compiled], Decision], triggers: Sequence[str], witness: Witness) -> Execution:
        def between(run: Callable[..., Any], node: Any, manifest: Any) -> Any:
            try:
                compiled = self._compiled(self._runner, node)
                with untraced():
                    decision = choose(compiled)
            except GivenUp:
                return without_running(node, RunStatus.Skipped, "The build ended while it waited for its table")
            self._build.events.forget_references(self.unique_id)
            self.notes.sql, self.notes.witness = getattr(node, "compiled_code", None) or "", witness
            with self._build.tracer.tracing(self.unique_id, self.notes):
                return self._act_on(decision, node, lambda chosen: run(chosen, manifest))

        self._witness, began = witness, time.monotonic()
        shown = {TRIGGERS_VARIABLE: json.dumps(triggers)} if triggers else {}
        self._build.tracer.compiles.setdefault(self.unique_id, Notes()).skips_writes = witness.has_served
        with showing(shown), self._build.tracer.tracing(self.unique_id):
            wrap(self._runner, "run", between)
            self.result = self._call()
        billed, referenced = self._build.events.spent_by(self.unique_id)
        return replace(
            execution_of(self.result),
            seconds=time.monotonic() - began,
            bytes_billed=billed,
            referenced=referenced,
            used=frozenset(self.notes.used),
            sent=self.notes.sent,
        )

    def _act_on(self, decision: Decision, node: Any, run: Callable[[Any], Any]) -> Any:
        if decision.action is Action.FAIL:
            raise DbtRuntimeError(str(decision.reason))
        if decision.reuses:
            passed = TestStatus.Warn if decision.reused and decision.reused.has_warned else TestStatus.Pass
            status = passed if str(node.resource_type) in ("test", "unit_test") else RunStatus.Success
            # A hook may take a success to mean that the inputs' new rows have been loaded.
            status = RunStatus.NoOp if decision.reason.why is Why.MAY_LAG else status
            return without_running(node, status, f"Reused: {decision.reason}")
        # A seed has no history to spare, and only a full refresh gives its table the file's new columns.
        is_plain_seed = str(node.resource_type) == "seed" and not node.config.pre_hook
        if self._drops or (
            is_plain_seed and node.config.full_refresh is None and self._build.spares_from_refresh(node)
        ):
            self._drop_table()
        if self.is_batched:
            empty = [each for each in decision.loaded_before if not self._gives_rows(each)]
            wanted = [each for each in decision.batches if each not in empty]
            due = list(map(_as_times, wanted or self.usual_window()[-1:]))
            patch(self._runner, "get_batches", lambda model: dict(enumerate(due)))
        if decision.keeps_rows:
            # dbt's first batch would otherwise replace the table, and the earlier batches with it.
            self._build.override_refresh(node, False)
        if decision.hooks_first:
            node = copy.deepcopy(node)
            owed = [hook for hook in node.config.post_hook if hook_key(hook.sql) in decision.hooks_first]
            node.config.pre_hook = [*owed, *node.config.pre_hook]
        self.notes.skips_statement = decision.action is Action.FINISH_HOOKS
        return run(_with_no_rows(node, decision) if self.notes.skips_statement else node)

    def _gives_rows(self, batch: Batch) -> bool:
        """Or may do so."""
        with contextlib.suppress(DbtRuntimeError):
            for sql in filter(None, map(_sql_of, self._compiled_batches(self._runner, [_as_times(batch)]))):
                probe = f"select 1 from (\n{sql}\n) as batch limit 1"
                with untraced():
                    return bool(self._runner.adapter.execute(probe, fetch=True)[1].rows)
        return True

    def batch_finished(self, result: Any) -> None:
        with self._paying:
            for batch in result.batch_results.successful if result.batch_results else ():
                self._witness.after_batch(as_batch(batch))

    def preview(self) -> Compiled | None:
        probe = copy.copy(self._runner)
        node = probe.node = copy.deepcopy(self._node)
        with contextlib.suppress(Failure), self._connected(), self._build.tracer.tracing(self.unique_id):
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
        batches = self._compiled_batches(runner, window[-_MOST_BATCHES:])
        codes = [_sql_of(each) for each in batches or [node]]
        if window and not batches and node.language == "sql":
            codes = [*rehearse(build.config, build.manifest, node, [node.raw_code]).statements]
        node = batches[-1] if batches else node
        config, templates, code = node.config, templates_of(node), codes.pop()
        used_by_sql = frozenset(build.tracer.compiling(node).used)
        scene = Scene(has_flags=self.unique_id not in build.added)
        first, last = rehearse(build.config, build.manifest, node, templates.pre_hooks, scene), []
        used_by_hook = {hook_key(hook): Notes() for hook in templates.post_hooks}
        for hook in templates.post_hooks:
            with build.tracer.tracing(self.unique_id, used_by_hook[hook_key(hook)]):
                last.append(rehearse(build.config, build.manifest, node, [hook], scene))
        pieces = [piece for name in _EXPRESSIONS for piece in as_list(config.get(name))]
        pieces += [f"0 {config.get(name)}" for name in _CONDITIONS if config.get(name) not in (None, "!= 0")]
        expressions = [f"select {piece}" for piece in pieces if not piece.isidentifier() and piece != "count(*)"]
        notes = build.tracer.compiling(node)
        notes.used.update(*(each.used for each in used_by_hook.values()))
        return Compiled(
            sql=with_header(templates.header, code or ""),
            pre_hooks=first.statements,
            post_hooks={hook_key(hook): each.statements for hook, each in zip(templates.post_hooks, last, strict=True)},
            are_hooks_known=all(each.is_exact for each in (first, *last)),
            expressions=[*expressions, *filter(None, codes if window else ())],
            queries=notes.sent,
            answers=notes.answers,
            reads_itself="_dbt_max_partition" in (code or "") or any(map(config.get, _MERGE_RULES)),
            is_refresh=self.is_refresh,
            backfill=digest(self._backfill) if any(self._backfill) and (window or notes.used & FLAGS) else "",
            window=list(map(as_batch, window)),
            is_whole=len(window) == len(batches),
            replaces=config.get("materialized") in ("incremental", "snapshot") and self._replaces(node),
            config=digest({name: value for name, value in config.to_dict().items() if not name.endswith("hook")}),
            used=frozenset(notes.used),
            used_by_sql=used_by_sql,
            used_by_hook={hook: frozenset(each.used) for hook, each in used_by_hook.items()},
        )

    def _compiled_batches(self, runner: Any, window: Sequence[Any]) -> list[Any]:
        """dbt compiles a microbatch model batch by batch, and will do so again. So none, if its Jinja writes."""
        nodes = []
        with contextlib.suppress(WouldWrite), only_reading():
            for batch in window:
                node = copy.deepcopy(runner.node)
                single = MicrobatchBatchRunner(runner.config, runner.adapter, node, 0, 0, 0, {0: batch}, True, True)
                nodes.append(single.compile(self._build.manifest_for(node)))
            return nodes
        return []

    def _replaces(self, node: Any) -> bool:
        with untraced():
            earlier = self._runner.adapter.get_relation(node.database, node.schema, node.identifier)
        return self.is_refresh or not earlier or earlier.is_view


def _as_times(batch: Batch) -> tuple[datetime, ...]:
    return tuple(map(datetime.fromisoformat, batch))


def _sql_of(node: Any) -> str | None:
    return getattr(node, "compiled_code", None) if getattr(node, "language", None) == "sql" else None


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


def _with_no_rows(node: Any, decision: Decision) -> Any:
    """A copy that stages nothing, so that dbt runs only what follows its statement, which is left out."""
    empty, finished = copy.deepcopy(node), Counter(decision.finished_hooks)
    config = empty.config
    config.pre_hook = config.pre_hook if decision.runs_pre_hooks else []
    hooks, config.post_hook = config.post_hook, []
    for hook in hooks:
        finished[hook_key(hook.sql)] -= 1
        config.post_hook += [hook] if finished[hook_key(hook.sql)] < 0 else []
    config.on_schema_change = "ignore"
    if isinstance(partitioning := config.get("partition_by"), dict):
        partitioning["copy_partitions"] = False
    # A snapshot's table has more columns than its query.
    source = f"(\n{node.compiled_code}\n)" if str(node.resource_type) == "snapshot" else node.relation_name
    empty.language, empty.compiled_code = "sql", f"select * from {source} as added_already where false limit 0"
    return empty
