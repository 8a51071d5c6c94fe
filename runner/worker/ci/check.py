"""A pull request's way through a run: find what differs, move it, build it, and compare it with production."""

import contextvars
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from runner.outcome import Refused
from runner.phrases import count, some
from runner.planning.planner import in_order, make_plan
from runner.planning.selection import stateful_methods
from runner.project.node import key_of
from runner.project.plan import NodeResult, Plan, Reason, display_name, is_good, kind_of
from runner.project.pull_request import Findings, PullRequest
from runner.protocol import Checked, LogLine, Verdict, WantProduction
from runner.records import Record
from runner.worker.building import Building
from runner.worker.ci import datasets
from runner.worker.ci.causes import cause_of
from runner.worker.ci.changes import LACKING, Changes, find_changes, production_build
from runner.worker.engine.dbt_core.adapter import catalog_for, shelf_for
from runner.worker.engine.dbt_core.moving import Move, move_nodes
from runner.worker.engine.dbt_core.old_comparing import Comparer
from runner.worker.engine.dbt_core.old_restarts import RestartingHooks
from runner.worker.engine.dbt_core.old_write_guard import WriteGuard
from runner.worker.engine.dbt_core.runner import LedgerHooks
from runner.worker.engine.dbt_core.specs import Blueprints

T = TypeVar("T")

_AT_ONCE = 16


class Check(Building):
    _moves: dict[str, Move]
    _restarts: dict[str, Move | None]
    _findings: Findings

    @property
    def _request(self) -> PullRequest:
        assert self._order.pull_request
        return self._order.pull_request

    def run(self, volatile_files: set[str]) -> Verdict:
        build, config = self._build, self._build.task.config
        if build.adapter_type not in ("bigquery", "duckdb"):
            raise Refused(
                f"`ci` cannot keep a {build.adapter_type} target from writing production. Use BigQuery or DuckDB."
            )
        if build.project.is_sampled:
            raise Refused("--empty and --sample build no real data, so `ci` would have nothing to compare. Drop them.")
        if stateful_methods(build.project, self._order.selection):
            raise Refused("`ci` finds what has changed by itself. Take the `state:` or `source_status:` term out.")
        self._get_ready()
        if self._request.cleans:
            return self._clean()
        skipped: dict[str, list[str]] = {}
        guard = self._guard = WriteGuard(config, skipped)
        guard.install()
        self._find_and_move(skipped)
        guard.allow(self._findings.datasets, (move.own for move in self._moves.values()))
        self._channel.send(Checked(self._findings))
        return super().run(volatile_files)

    def _clean(self) -> Verdict:
        self._channel.on_others = self._ledger.turns.hear
        self._ledger.turns.claim_everything()
        dropped = datasets.clean(shelf_for(self._build.task.config), self._request)
        self._channel.send(LogLine("INFO", f"Dropped {count(len(dropped), 'dataset')}: {some(dropped, 50) or 'none'}."))
        self._channel.send(Checked(Findings(datasets=dropped, is_clean_up=True)))
        self._announce(Plan([]))
        return Verdict()

    def _find_and_move(self, skipped: dict[str, list[str]]) -> None:
        self._build.read_project_again(self._build.project.models_behind_sources())
        task, project = self._build.task, self._build.project
        catalog = catalog_for(task.config)
        blueprints = Blueprints(project, task, catalog)
        scope = make_plan(project, replace(self._order.selection, command="build", upstream=True), is_outline=True)
        disabled = {key_of(catalog.resolve(name)): node for node, name in project.disabled_tables.items()}
        production = self._channel.ask(WantProduction(sorted({*disabled, *(node.key for node in blueprints.values())})))
        self._earlier, records = production.earlier, production.records
        self._require_overlap(records)

        def kinds_of(nodes: set[str]) -> dict[str, str]:
            def kind(node: str) -> str:
                name = blueprints[node].table
                is_routine = blueprints[node].shape == "routine"
                return (catalog.routine(name) if is_routine else catalog.table(name, count_rows=False)).kind

            return _for_each(kind, nodes, _AT_ONCE)

        changes = find_changes(
            project.nodes,
            blueprints,
            records,
            scope.parents,
            lambda node: getattr(project.resources[node], "language", None) == "python" and kind_of(node) == "model",
            lambda nodes: {node for node, kind in kinds_of(nodes).items() if kind == "missing"},
        )
        builds = {node: production_build(blueprints[node], records) for node in (*changes.reasons, *changes.tests)}
        # dbt empties a seed's table and fills it again, so its old columns matter too.
        kinds = kinds_of(
            {node for node in changes.reasons if blueprints[node].shape == "incremental" or kind_of(node) == "seed"}
        )
        clones = {node: blueprints[node].table for node, kind in kinds.items() if kind == "table"}

        skipped |= {display_name(node): [why] for node, why in changes.unchecked.items()}
        for key in disabled.keys() - {node.key for node in blueprints.values()}:
            if records[key].table.built:
                skipped[display_name(disabled[key])] = ["production builds it, but it is disabled here"]
        self._moves = move_nodes(task, project, list(builds), self._request, skipped)
        self._restarts = {node: self._moves[node] if node in clones else None for node in kinds}
        self._build.read_project_again(project.writer_behind)
        self._ledger.starts_from = {node: clones.get(node) for node in kinds}
        self._plan = self._plan_of(changes)
        written = (
            node
            for node in map(project.resources.__getitem__, self._moves)
            if node.is_relational or kind_of(node.unique_id) == "function"
        )
        self._findings = Findings(
            reasons=changes.reasons,
            production_bytes={node: built.bytes_billed for node, built in builds.items() if built},
            exposures=[display_name(node) for node in changes.exposures],
            skipped=skipped,
            datasets=sorted({node.schema for node in written}),
        )

    def _require_overlap(self, records: Mapping[str, Record]) -> None:
        """With another target than production's, everything would be new, and would be built and billed."""
        assert self._order.build
        if not (self._order.build.force or any(record.table.built for record in records.values())):
            target = self._build.task.config.credentials
            raise Refused(
                f"Production's store has no build of any table of this project in {target.database}.{target.schema}. "
                "Run `ci` with production's DBT_TARGET and variables. If this does move every table, add --force."
            )

    def _plan_of(self, changes: Changes) -> Plan:
        reasons: dict[str, Reason] = {
            node: "upstream" if why == LACKING else "selected" for node, why in changes.reasons.items()
        }
        return Plan(in_order(self._build.project, reasons | dict.fromkeys(changes.tests, "test")))

    def plan(self) -> Plan:
        return self._plan

    def _hooks(self, *parts: Any) -> LedgerHooks:
        return RestartingHooks(*parts, restarts=self._restarts, guard=self._guard)

    def _run_nodes(self, plan: Plan) -> bool:
        task, order = self._build.task, self._order.build
        assert order
        datasets.provide(shelf_for(task.config), self._request, self._findings.datasets)
        has_succeeded = super()._run_nodes(plan)
        results = {result.node.unique_id: result for result in task.node_results}
        built = [
            node
            for node in self._findings.reasons
            if node in results and is_good({"status": str(results[node].status)}) and kind_of(node) != "function"
        ]
        comparer = Comparer(task, self._build.project, self._ledger.examiner, self._channel, order.audit_columns)
        tables = _for_each(
            lambda node: comparer.compare(node, self._moves[node], self._earlier.get(node)), built, task.config.threads
        )
        causes = {node: cause for node, result in results.items() if (cause := _cause_of(result))}
        for node in (
            node for node, found in tables.items() if found is None and display_name(node) in self._findings.skipped
        ):
            message = causes[node] = "It writes outside the pull request's dataset, so it could not be checked."
            self._events.step_finished(node, NodeResult(status="error", message=message), None)
        found = {node: changes for node, changes in tables.items() if changes}
        self._channel.send(Checked(msgspec.structs.replace(self._findings, tables=found, causes=causes)))
        return has_succeeded


def _cause_of(result: Any) -> str | None:
    node = result.node
    # Any other calculation could give a value from a row.
    is_count = kind_of(node.unique_id) == "test" and node.config.fail_calc == "count(*)"
    return cause_of(result.message or "", getattr(node, "raw_code", ""), result.failures if is_count else None)


def _for_each(work: Callable[[str], T], nodes: Iterable[str], at_once: int) -> dict[str, T]:
    with ThreadPoolExecutor(at_once) as pool:
        futures = {node: pool.submit(contextvars.copy_context().run, work, node) for node in nodes}
        return {node: future.result() for node, future in futures.items()}
