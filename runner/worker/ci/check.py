"""A pull request's way through a run: find what differs, move it, build it, and compare it with production."""

import contextvars
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import msgspec

from runner.outcome import Refused
from runner.phrases import count, some
from runner.planning.one_off import refuse_to_spare
from runner.planning.planner import in_order, make_plan
from runner.planning.selection import stateful_methods
from runner.project.node import key_of
from runner.project.plan import GOOD_STATUSES, NodeResult, Plan, Reason, display_name, kind_of
from runner.project.pull_request import Findings, PullRequest
from runner.protocol import Checked, LogLine, Verdict, WantProduction
from runner.records import Record, TableRecord
from runner.reuse.rules import Rule
from runner.warehouse.base import Sandbox
from runner.worker.bookkeeper import Bookkeeper
from runner.worker.building import Building
from runner.worker.ci.causes import cause_of
from runner.worker.ci.changes import LACKING, find_changes, production_build
from runner.worker.ci.comparison import Comparer
from runner.worker.ci.isolation import WriteGuard, clean, provide
from runner.worker.engine.base import Execution, Failure, Task
from runner.worker.node import run_node
from runner.worker.starving import Starving

T = TypeVar("T")
_AT_ONCE = 16


class Check(Building):
    @property
    def _request(self) -> PullRequest:
        assert self._order.pull_request
        return self._order.pull_request

    @property
    def _sandbox(self) -> Sandbox:
        if not (sandbox := self._engine.warehouse.sandbox):
            raise Refused("`ci` cannot keep this kind of target from writing production. Use BigQuery or DuckDB.")
        return sandbox

    def run(self) -> Verdict:
        engine, sandbox = self._engine, self._sandbox
        if engine.project.is_sampled:
            raise Refused("--empty and --sample build no real data, so `ci` would have nothing to compare. Drop them.")
        if stateful_methods(engine.project, self._order.selection):
            raise Refused("`ci` finds what has changed by itself. Take the `state:` or `source_status:` term out.")
        self._get_ready()
        if self._request.cleans:
            return self._clean()
        self._guard = WriteGuard(sandbox, engine.warehouse.dialect, engine.home[0], engine.relocation.current_node)
        self._find_and_move(self._guard.skipped)
        self._guard.allow(self._findings.datasets, (move.own.name for move in self._moves.values()))
        self._channel.send(Checked(self._findings))
        return super().run()

    def _clean(self) -> Verdict:
        self._turns.claim_everything()
        dropped = clean(self._sandbox, self._request)
        self._channel.send(LogLine("INFO", f"Dropped {count(len(dropped), 'dataset')}: {some(dropped, 50) or 'none'}."))
        self._channel.send(Checked(Findings(datasets=dropped, is_clean_up=True)))
        self._announce(Plan([]))
        return Verdict()

    def _find_and_move(self, skipped: dict[str, list[str]]) -> None:
        engine, warehouse = self._engine, self._engine.warehouse
        engine.relocation.follow_sources()
        project, specs = engine.project, engine.specs
        scope = make_plan(project, replace(self._order.selection, command="build", upstream=True), is_outline=True)
        disabled = {key_of(warehouse.resolve(name)): node for node, name in engine.relocation.disabled_tables.items()}
        enabled = {node.key for node in specs.values()}
        production = self._channel.ask(WantProduction(sorted({*disabled, *enabled})))
        self._earlier, records = production.earlier, production.records
        self._require_overlap(records)

        def kind(node: str) -> str:
            name, is_routine = specs[node].relation
            return (warehouse.routine(name) if is_routine else warehouse.table(name, count_rows=False)).kind

        def missing_among(nodes: set[str]) -> set[str]:
            return {node for node, found in _for_each(kind, nodes, _AT_ONCE).items() if found == "missing"}

        changes = find_changes(project.nodes, specs, records, scope.parents, missing_among)
        builds = {node: production_build(specs[node], records) for node in (*changes.reasons, *changes.tests)}
        # dbt empties a seed's table and fills it again, so its old columns matter too.
        restarted = (node for node in changes.reasons if specs[node].shape == "incremental" or kind_of(node) == "seed")
        kinds = _for_each(kind, restarted, _AT_ONCE)
        self._starts_from = {node: specs[node].table if found == "table" else None for node, found in kinds.items()}
        skipped |= {display_name(node): [why] for node, why in changes.unchecked.items()}
        for key in (key for key in disabled.keys() - enabled if records[key].table.built):
            skipped[display_name(disabled[key])] = ["production builds it, but it is disabled here"]
        self._moves = engine.relocation.move(builds, self._request, self._starts_from)
        skipped |= {display_name(node): ["grants"] for node, move in self._moves.items() if move.had_grants}
        skipped |= {display_name(hook): ["a hook of the project"] for hook in project.hooks}
        reasons: dict[str, Reason] = {
            n: "upstream" if why == LACKING else "selected" for n, why in changes.reasons.items()
        }
        self._plan = Plan(in_order(engine.project, reasons | dict.fromkeys(changes.tests, "test")))
        self._findings = Findings(
            reasons=changes.reasons,
            production_bytes={node: built.bytes_billed for node, built in builds.items() if built},
            exposures=[display_name(node) for node in changes.exposures],
            skipped=skipped,
            datasets=sorted({move.own.name[-2] for move in self._moves.values() if move.has_table}),
        )

    def _require_overlap(self, records: Mapping[str, Record]) -> None:
        """With another target than production's, everything would be new, and would be built and billed."""
        if not (self._build.force or any(record.table.built for record in records.values())):
            raise Refused(
                f"Production's store has no build of any table of this project in {'.'.join(self._engine.home)}. "
                "Run `ci` with production's DBT_TARGET and variables. If this does move every table, add --force."
            )

    def plan(self) -> Plan:
        added = [node.unique_id for node in self._plan.nodes if node.reason == "upstream"]
        refuse_to_spare(self._engine.spare_from_one_off_flags(added), self._order.selection)
        return self._plan

    def _guard_draining(self, plan: Plan, starving: Starving) -> None:
        """No statement of a check reaches production's tables."""

    def _execute(self, keeper: Bookkeeper) -> dict[str, Execution]:
        engine, findings = self._engine, self._findings
        provide(self._sandbox, self._request, findings.datasets)
        keeper.as_sent = self._guard.as_sent
        executions = engine.execute(
            keeper.plan, self._build.first_attempt_at, keeper, lambda task: self._run_node(keeper, task)
        )
        good = {node for node, execution in executions.items() if execution.status in GOOD_STATUSES}
        built = [node for node in findings.reasons if node in good and kind_of(node) != "function"]
        comparer = Comparer(engine.relocation, self._sandbox, self._observer, self._channel, self._build.audit_columns)
        tables = _for_each(
            lambda node: comparer.compare(node, self._moves[node], self._earlier.get(node)), built, engine.threads
        )
        causes = {
            node: cause
            for node, each in executions.items()
            if (cause := cause_of(each.message, self._code(node), each.failing_rows))
        }
        for node in (node for node in built if tables[node] is None and display_name(node) in findings.skipped):
            message = causes[node] = "It writes outside the pull request's dataset, so it could not be checked."
            engine.report(node, NodeResult(status="error", message=message), None)
        found = {node: changes for node, changes in tables.items() if changes}
        self._channel.send(Checked(msgspec.structs.replace(findings, tables=found, causes=causes)))
        return executions

    def _code(self, unique_id: str) -> str:
        return self._engine.templates(unique_id).sql

    def _run_node(self, keeper: Bookkeeper, task: Task) -> NodeResult:
        """A table that builds on itself starts from production's, and never from an earlier push's."""
        node, move = keeper.recall(task.unique_id), self._moves.get(task.unique_id)
        if move and node.starts_afresh and not self._is_current(keeper, task):
            keeper.ledger.save(node.key, TableRecord(is_dirty=True), is_awaited=True)
            self._observer.stamps.forget([node.table])
            source = self._starts_from[node.unique_id]
            try:
                copy = source and self._sandbox.copying(source, move.production.quoted, move.own.quoted, move.is_native)
                task.replace_table(copy or None)
            except Failure as failure:
                task.fail(str(failure))
                return {"status": "error"}
        return run_node(keeper, task)

    def _is_current(self, keeper: Bookkeeper, task: Task) -> bool:
        """It is compiled on the side, since its Jinja must see the table that it will really start from."""
        node = keeper.specs[task.unique_id]
        compiled = task.preview() if keeper.ledger.built(node) else None
        self._guard.end_session()
        if not compiled:
            return False
        rule = Rule(keeper.state_of(node))
        return rule.judge(keeper.observe(rule, compiled)).reuses


def _for_each(work: Callable[[str], T], nodes: Iterable[str], at_once: int) -> dict[str, T]:
    with ThreadPoolExecutor(at_once) as pool:
        futures = {node: pool.submit(contextvars.copy_context().run, work, node) for node in nodes}
        return {node: future.result() for node, future in futures.items()}
