"""Puts the ledger between dbt's compiling a node and its running it."""

import copy
import functools
import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from dbt.artifacts.schemas.results import RunStatus, TestStatus
from dbt.artifacts.schemas.run import RunResult
from dbt.task.run import MicrobatchBatchRunner, MicrobatchModelRunner
from dbt_common.exceptions import DbtRuntimeError

from runner.names import TRIGGERS_VARIABLE
from runner.worker.dbt.events import Events, as_batch
from runner.worker.dbt.jinja_queries import JinjaQueries
from runner.worker.dbt.patches import patch, require, wrap
from runner.worker.dbt.relation_cache import RelationCache
from runner.worker.dbt.renderings import is_refresh, rendering_of, with_no_rows
from runner.worker.dbt.scope import showing
from runner.worker.reuse.batch_visit import BatchVisit
from runner.worker.reuse.blueprint import Rendering
from runner.worker.reuse.bookkeeper import Bookkeeper
from runner.worker.reuse.visit import CannotSay, NodeRun, Visit
from runner.worker.turns import GivenUp


class LedgerHooks:
    def __init__(
        self, task: Any, keeper: Bookkeeper, events: Events, relations: RelationCache, queries: JinjaQueries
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
