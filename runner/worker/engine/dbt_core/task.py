"""`dbt build` and its parts, such as `dbt run`, made to run an exact set of nodes and to report each one.

dbt loads its flags, profile and manifest as it always does. Only the task that it then runs is swapped.
"""

import functools
import sys
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import dbt.task.build
import dbt.task.run
import dbt.task.seed
import dbt.task.snapshot
import dbt.task.test
from dbt import selected_resources
from dbt.artifacts.schemas.results import RunStatus
from dbt.artifacts.schemas.run import RunResult
from dbt.cli.main import dbtRunner
from dbt.compilation import Linker
from dbt.graph import Graph, GraphQueue
from dbt.task.run import MicrobatchBatchRunner
from dbt_common.events.contextvars import task_contextvars
from dbt_common.exceptions import DbtBaseException

from runner.project.plan import NodeResult, Plan, kind_of, reachable
from runner.worker.claims import Turns
from runner.worker.engine.base import Conductor
from runner.worker.engine.dbt_core.events import Events
from runner.worker.engine.dbt_core.patches import overriding, patch, require, wrap
from runner.worker.engine.dbt_core.project import DbtProject
from runner.worker.engine.dbt_core.relations import RelationCache
from runner.worker.engine.dbt_core.runner import DbtTask, without_running
from runner.worker.engine.dbt_core.scope import (
    ONE_OFF_FLAGS,
    has_one_off_flags,
    hiding,
    with_own_ephemerals,
)
from runner.worker.engine.dbt_core.tracer import Tracer

_RECORDED = ("model", "seed", "snapshot", "function", "test", "unit_test")
# For each command: the module and the name of its task, and the kinds of node that it runs.
_COMMANDS = {
    "build": (dbt.task.build, "BuildTask", None),
    "run": (dbt.task.run, "RunTask", ["model"]),
    "test": (dbt.task.test, "TestTask", ["test", "unit_test"]),
    "seed": (dbt.task.seed, "SeedTask", ["seed"]),
    "snapshot": (dbt.task.snapshot, "SnapshotTask", ["snapshot"]),
}


def invoke(
    args: list[str], on_event: Callable[[Any], None], on_parsed: Callable[["PlannedTask"], None]
) -> BaseException | None:
    """Run a dbt command, and give the exception that ended it, if any."""

    module, task_name, kinds = _COMMANDS.get(args[0], _COMMANDS["build"])

    @overriding()
    class Task(PlannedTask):
        def resource_types(self, *rest: Any, **named: Any) -> list[Any]:
            # Only `build` and `test` have the flags that filter by type.
            has_flags = args[0] in ("build", "test")
            allowed = super().resource_types(*rest, **named) if has_flags else self.ALL_RESOURCE_VALUES
            return [kind for kind in allowed if kinds is None or str(kind) in kinds]

        def run(self) -> None:
            # The tasks that steps use are yet to be imported, and derive from dbt's own.
            patch(module, task_name, own_task)
            with task_contextvars(project_root=self.config.project_root):
                on_parsed(self)

        def interpret_results(self, results: object) -> bool:
            return True  # The supervisor judges, against the plan.

    own_task = patch(module, task_name, Task)
    # dbt shows these words as `invocation_command`.
    sys.argv = ["dbt", *args]
    # The events are the log, so dbt's own console stays silent.
    error: BaseException | None = dbtRunner(callbacks=[on_event]).invoke([*args, "--log-level", "none"]).exception
    return error


@overriding("override_refresh", "run_plan", "manifest_for", "spares_from_refresh")
class PlannedTask(dbt.task.build.BuildTask):  # type: ignore[misc]
    graph: Graph
    tracer: Tracer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._overridden: list[tuple[Any, bool | None]] = []
        self._may_build = True
        self._put_off: set[str] = set()
        self._tasks: dict[str, DbtTask] = {}

    def override_refresh(self, node: Any, refreshes: bool) -> None:
        self._overridden.append((node, node.config.full_refresh))
        node.config.full_refresh = refreshes

    def run_plan(
        self,
        plan: Plan,
        project: DbtProject,
        events: Events,
        relations: RelationCache,
        conductor: Conductor,
        run_node: Callable[[DbtTask], NodeResult | None],
    ) -> None:
        """Unlike dbt's `run`, this runs the hooks even when no node is left."""
        self.events, self.relations, self.conductor, self.run_node = events, relations, conductor, run_node
        self.turns = conductor.turns
        self.turns.is_ending = lambda: require(self, "_raise_next_tick") is not None
        self._put_off = set(project.hooks) - set(plan.hooks)
        self.nodes, self.writer_behind = set(plan.parents), project.writer_behind
        self.lineage = reachable(self.nodes, lambda node: project.nodes[node].parents)
        self.added = {node.unique_id for node in plan.nodes if node.reason == "upstream"}
        try:
            self._runtime_initialize()
            self.execute_with_hooks(frozenset(node.unique_id for node in self._flattened_nodes))
        finally:
            for node, full_refresh in reversed(self._overridden):
                node.config.full_refresh = full_refresh

    def compile_manifest(self) -> None:
        """dbt would link and serialise the whole project; only the plan and its ancestors matter here."""
        self.compiler.initialize()
        linker = Linker()
        linker.graph = self.graph.graph.subgraph(self.lineage).copy()
        linker.graph.add_edges_from(
            (writer, source) for source, writer in self.writer_behind.items() if source in self.lineage
        )
        # dbt finds a node's tests in the child map, and must find only those that are in this graph.
        whole = self.manifest.child_map
        self.manifest.child_map = {node: list(linker.graph.successors(node)) for node in linker.graph}
        if self.args.which == "build":
            linker.add_test_edges(self.manifest)
        self.manifest.child_map = whole
        self.graph = Graph(linker.graph)

    def get_graph_queue(self) -> GraphQueue:
        # dbt runs a unit test just before its model. One whose model is not built goes in the queue itself.
        self.selected_unit_tests = {
            node
            for node in self.nodes
            if kind_of(node) == "unit_test" and self.manifest.unit_tests[node].depends_on.nodes[0] in self.nodes
        }
        self.build_model_to_unit_test_map(self.selected_unit_tests)
        queued = self.nodes - self.selected_unit_tests
        selected_resources.set_selected_resources(queued)
        queue = ChosenQueue(self.graph.get_subset_graph(queued).graph, self.manifest, queued)
        seconds, skipped = self.conductor.usual_seconds(queued), require(self, "_skipped_children")
        queue.choose_by(self.turns, seconds, self.config.threads, skipped)
        return queue

    def populate_adapter_cache(self, adapter: Any, required_schemas: Any = None) -> None:
        """dbt makes a relation of every node to learn which datasets to list. One node of each is enough."""
        if self.args.populate_cache:
            nodes = (node for node in self.manifest.nodes.values() if node.is_relational and not node.is_external_node)
            one_each = {(node.database, node.schema): node for node in nodes if not node.is_ephemeral_model}
            only = required_schemas if self.args.cache_selected_only else None
            adapter.set_relations_cache(one_each.values(), required_schemas=only)

    def before_run(self, adapter: Any, selected_uids: Any) -> Any:
        self._may_build = super().before_run(adapter, selected_uids) == RunStatus.Success
        return RunStatus.Success

    def execute_nodes(self) -> Any:
        # Work done after a failed on-run-start would not count, and a retry would append its rows again.
        if not self._may_build:
            return self.node_results
        needs_twin = self.added and has_one_off_flags(self.args)
        self._manifest_for_spared = with_own_ephemerals(self.manifest) if needs_twin else self.manifest
        self.conductor.after_start_hooks()
        return super().execute_nodes()

    def get_hooks_by_type(self, phase: Any) -> list[Any]:
        return [hook for hook in super().get_hooks_by_type(phase) if hook.unique_id not in self._put_off]

    def get_hook_sql(self, adapter: Any, hook: Any, *rest: Any) -> Any:
        try:
            return super().get_hook_sql(adapter, hook, *rest)
        except DbtBaseException as error:
            self.node_results.append(RunResult.from_node(hook, RunStatus.Error, str(error)))
            raise

    def safe_run_hooks(self, adapter: Any, phase: Any, *rest: Any) -> Any:
        if not self.get_hooks_by_type(phase):
            return super().safe_run_hooks(adapter, phase, *rest)
        before, status = len(self.node_results), None
        self.turns.enter_hooks(str(phase))
        try:
            with self.tracer.tracing(f"operation.{phase}"):
                status = super().safe_run_hooks(adapter, phase, *rest)
            return status
        finally:
            self.turns.leave_hooks(str(phase), have_succeeded=status == RunStatus.Success)
            for result in self.node_results[before:]:
                self.events.node_finished(result, time.time() - result.execution_time)

    def call_runner(self, runner: Any, *rest: Any, **named: Any) -> Any:
        if hidden := self._hidden_from(runner.node):
            wrap(runner, "compile", lambda compile_node, _: compile_node(self._manifest_for_spared))
        with hiding(hidden):
            return self._call_and_report(runner, functools.partial(super().call_runner, runner, *rest, **named))

    def manifest_for(self, node: Any) -> Any:
        return self._manifest_for_spared if self._hidden_from(node) else self.manifest

    def spares_from_refresh(self, node: Any) -> bool:
        with hiding({}):
            return node.unique_id in self.added and bool(self.args.FULL_REFRESH)

    def _hidden_from(self, node: Any) -> Mapping[str, object]:
        return ONE_OFF_FLAGS if node.unique_id in self.added and not node.is_ephemeral_model else {}

    def _call_and_report(self, runner: Any, call: Callable[[], Any]) -> Any:
        if isinstance(runner, MicrobatchBatchRunner):
            task = self._tasks[runner.node.unique_id]
            with self.tracer.tracing(task.unique_id, task.notes):
                result = call()
            self.events.batch_finished(result)
            task.batch_finished(result)
            return result
        started_at = time.time()
        self.events.node_started(runner.node)
        result, notes = self._attend(runner, call)
        self.events.node_finished(result, started_at, notes)
        self.turns.done(runner.node.unique_id, has_failed=str(result.status) in ("error", "partial success"))
        return result

    def _attend(self, runner: Any, call: Callable[[], Any]) -> tuple[Any, NodeResult | None]:
        """Give dbt's result, and what the runner has to add to it."""
        node = runner.node
        try:
            self.relations.mend()
            task = DbtTask(self, runner, call)
            if runner.skip and task.is_batched and (window := task.usual_window()):
                self.conductor.note_skipped(task, window)
            if runner.skip or getattr(node, "is_ephemeral_model", False) or kind_of(node.unique_id) not in _RECORDED:
                with self.tracer.tracing(node.unique_id):
                    return call(), None
            self._tasks |= {node.unique_id: task} if task.is_batched else {}
            notes = self.run_node(task)
            return task.result, notes
        except Exception as bug:
            # Raised on one of dbt's threads, it would hang the build.
            self.events.report_bug()
            return without_running(node, RunStatus.Error, f"dbt-runner itself failed: {bug!r}"), None


@overriding("choose_by")
class ChosenQueue(GraphQueue):  # type: ignore[misc]
    """dbt orders by depth alone, and hands a node to its pool as soon as it is ready."""

    def choose_by(self, turns: Turns, seconds: Mapping[str, float], threads: int, skipped: Collection[str]) -> None:
        self._turns, self._threads, self._skipped = turns, threads, skipped
        turns.schedule({node: list(self.graph.predecessors(node)) for node in self.graph}, seconds)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        unique_id = self._turns.next_node(self._threads, self._skipped)
        # dbt counts unfinished work by this inner queue, so the chosen node takes the place of one entry, at the front.
        self.inner.get()
        self.inner.put((-1, unique_id))
        self.inner.task_done()
        return super().get(block, timeout)

    def mark_done(self, node_id: str) -> None:
        super().mark_done(node_id)
        self._turns.leave_thread(node_id)
