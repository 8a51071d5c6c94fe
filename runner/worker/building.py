"""A parsed project's way through a run: plan, claim, steps, nodes, steps, artifacts."""

import functools
import gc
import os
import shutil
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from runner.outcome import Refused
from runner.planning.one_off import reads_window
from runner.planning.planner import make_plan
from runner.planning.selection import stateful_methods
from runner.project.graph import Comparison
from runner.project.names import ARTIFACTS
from runner.project.node import AFTER, BEFORE, Hook, label_of
from runner.project.plan import GOOD_STATUSES, Plan, display_name
from runner.protocol import BuildOrder, Order, Planned, Ready, Verdict, Writer
from runner.records import digest
from runner.sql import Name
from runner.worker.bookkeeper import Bookkeeper
from runner.worker.changes import LedgerComparison, StateComparison
from runner.worker.changes.values import JobValues
from runner.worker.channel import Channel
from runner.worker.claims import Turns
from runner.worker.claims.needs import NeedsFinder
from runner.worker.draining import Draining
from runner.worker.engine.base import Engine, Execution, Freshness
from runner.worker.foresight import Foresight
from runner.worker.ledger import LedgerCache
from runner.worker.lineage import RunValues
from runner.worker.missing import Missing, check_beginnings
from runner.worker.node import run_node
from runner.worker.observe import Observer
from runner.worker.one_off import Shaped, check_flags, check_vars, check_window
from runner.worker.starving import DrainGuard, Starving
from runner.worker.steps import Steps
from runner.worker.triggers import TriggerFlow
from runner.worker.watch import Watch


class Building:
    """An order with no `build` only plans, and never touches the warehouse."""

    def __init__(self, engine: Engine, order: Order, channel: Channel, scratch: Path) -> None:
        self._engine = engine
        self._order = order
        self._channel = channel
        self._scratch = scratch
        self._ledger = LedgerCache(channel)
        self._turns = Turns(channel, self._forget)
        self._is_ready = False
        self._matched = order.build.matched if order.build else {}
        self._comparison: Comparison | None = None
        # By key, the tables that the run has claimed.
        self._claimed: Mapping[str, Name] = {}
        channel.on_others = self._turns.hear

    @property
    def _build(self) -> BuildOrder:
        assert self._order.build
        return self._order.build

    @property
    def _job(self) -> str:
        order = self._order
        own = order.selection.identity, order.vars
        return "" if order.build and order.build.override else digest(own)[:12]

    @functools.cached_property
    def _values(self) -> JobValues:
        set_up = (lambda: self._watch.set_up) if self._order.build else None
        return JobValues(self._engine.specs, self._ledger, self._order.before, set_up)

    @functools.cached_property
    def _steps(self) -> Steps:
        return Steps(self._engine, self._order, self._channel, self._turns, lambda: self._watch, self._scratch)

    @functools.cached_property
    def _observer(self) -> Observer:
        engine, build = self._engine, self._build
        owned, run_values = set(engine.specs.tables.values()), [*engine.run_values, build.run_id]
        return Observer(engine.warehouse, self._ledger, owned, build.audit_columns, run_values)

    @functools.cached_property
    def _missing(self) -> Missing:
        return Missing(self._engine.specs, self._ledger, self._observer, self._build)

    @functools.cached_property
    def _watch(self) -> Watch:
        shaped = Shaped(self._build.override, self._observer, self._hooks_read_window)
        return Watch(self._build, self._observer, self._turns, self._channel, shaped)

    @property
    def _hooks(self) -> list[Hook]:
        return [*self._engine.hooks, *self._steps.hooks]

    @functools.cached_property
    def _hooks_read_window(self) -> bool:
        engine = self._engine
        hooks = (engine.specs.mentions.code_reached_by(hook.code) for hook in self._hooks)
        return engine.has_window and any(map(reads_window, hooks))

    def run(self) -> Verdict:
        engine, steps = self._engine, self._steps
        if engine.project.is_sampled and self._build.triggers:
            raise Refused("--empty and --sample build no real data, so they must not consume a trigger. Check `.env`.")
        # Planning comes first, so that a bad selection is refused whatever the state of the warehouse.
        methods = stateful_methods(engine.project, self._order.selection)
        if "source_status" in methods or (methods and self._order.before):
            outline = self._outline()
            # What has changed depends on what the steps load.
            self._have_warehouse_alone()
            if not steps.run(BEFORE):
                self._announce(outline)
                return self._finish()
        plan = self.plan()
        foresight = Foresight(engine, plan, self._hooks)
        draining = Draining(engine, plan, foresight, self._ledger)
        triggers = TriggerFlow(engine, self._build, foresight, draining)
        plan = triggers.with_readers(plan)
        self._claim(plan, foresight)
        self._check_file(plan)
        check_flags(engine, plan, self._order.selection, foresight, draining)
        self._guard_draining(plan, Starving(engine, plan, foresight, self._ledger, draining))
        self._watch.shaped.foresee(foresight, engine.specs)
        if put_off := triggers.hooks_to_put_off(plan):
            plan = replace(plan, hooks=[each for each in plan.hooks if each not in put_off], steps=steps.drop(put_off))
        self._watch.is_unforeseen_at_end = foresight.is_unforeseen_at_end
        check_beginnings(engine, plan, self._hooks, self._missing, draining.reads_itself)
        keeper = self._keeper(plan, triggers, draining)
        if first := triggers.to_serve_first(plan, keeper):
            return Verdict(serve_first=first)
        triggers.refuse_to_drain(plan, keeper)
        triggers.refuse_to_refresh(plan, keeper)
        triggers.refuse_to_append(plan, keeper)
        self._announce(plan)
        if "source_status" in methods:
            steps.warn_of_stale_sources()
        if steps.run(BEFORE) and (not plan.nodes or self._run_nodes(keeper)):
            steps.run(AFTER)
        return self._finish()

    def plan(self) -> Plan:
        comparison = self._comparison = self._compare(may_query=bool(self._order.build))
        engine, selection = self._engine, self._order.selection
        plan = make_plan(
            engine.project,
            selection,
            comparison,
            missing_among=self._missing_stops,
            spare=engine.spare_from_one_off_flags,
        )
        self._matched = comparison.matched
        self._steps.note_plan(plan)
        idle = check_window(engine, plan, self._hooks_read_window, bool(selection.nodes))
        return replace(plan, steps=self._steps.ids, warnings=plan.warnings + idle)

    def _outline(self) -> Plan:
        """It leaves the warehouse alone, and so takes every source for fresher."""
        self._get_ready()
        plan = make_plan(self._engine.project, self._order.selection, self._compare(may_query=False), is_outline=True)
        self._steps.note_plan(plan)
        return replace(plan, steps=self._steps.ids, unresolved=[])

    def _compare(self, may_query: bool) -> Comparison:
        def freshness(sources: set[str]) -> Mapping[str, Freshness]:
            self._have_warehouse_alone()
            return self._steps.freshness_of(sources)

        def observer() -> Observer:
            self._have_warehouse_alone()
            return self._observer

        comparison: Comparison
        if self._engine.has_state:
            comparison = StateComparison(self._engine, freshness if may_query else None)
        else:
            comparison = LedgerComparison(
                self._engine,
                self._ledger,
                observer if may_query else None,
                self._matched,
                self._values,
                self._order.build,
            )
        self._engine.project.answer_states_with(comparison)
        return comparison

    def _missing_stops(self, nodes: set[str], own: set[str]) -> set[str]:
        """Their own job may be building them just now, so a missing one is looked for again once it is done."""
        if not (self._order.build and nodes):
            return set()
        self._get_ready() if self._engine.warehouse.is_shared else self._have_warehouse_alone()
        is_missing = functools.partial(self._missing.is_no_stop, apart_from=own)
        if self._missing.among(nodes, is_missing):
            self._have_warehouse_alone()
        return self._missing.among(nodes, is_missing)

    def _replaceable_among(self, nodes: set[str]) -> set[str]:
        return self._missing.among(nodes, self._missing.has_nothing_to_lose)

    def _get_ready(self) -> None:
        if self._is_ready:
            return
        self._channel.ask(Ready(self._engine.invocation_id, self._engine.warehouse.jobs_target))
        self._engine.warehouse.begin(self._build.labels)
        self._engine.trace(self._watch)
        self._is_ready = self._channel.is_building = True
        # What importing, parsing and planning made stays alive, so the collector need never visit it.
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()

    def _have_warehouse_alone(self) -> None:
        self._get_ready()
        self._turns.claim_everything()

    def _claim(self, plan: Plan, foresight: Foresight) -> None:
        """The tables of the plan and of the steps. It also fetches their records."""
        self._get_ready()
        specs, nodes, ledger = self._engine.specs, self._engine.project.nodes, self._ledger
        planned = [specs[node] for node in plan.parents if node in specs]
        keys = [specs[each].key for node in planned for each in (node.unique_id, *node.parents)]
        ledger.introduce(
            {
                specs[node].key: Writer(node, digest(specs.spelled_table(node)), nodes[node].is_batched)
                for node in plan.parents
                if nodes[node].is_batched or nodes[node].only_appends
            }
        )
        needs = None
        if self._engine.warehouse.is_shared:
            ledger.fetch(keys)
            finder = NeedsFinder(self._engine, ledger, foresight, self._steps.done)
            needs = finder.of(plan, self._build.reuse == "all", self._build.reuse != "none")
            self._claimed = finder.names
        labels = {key: label_of(name) for key, name in self._claimed.items()}
        self._turns.claim_everything() if needs is None else self._turns.claim(needs, labels)
        ledger.fetch(keys)
        ledger.expect_tests(node for node in planned if node.is_test)

    @functools.cached_property
    def _paths(self) -> tuple[str, ...]:
        """The way from the store counts too, since a project's folder may move with both in it."""
        if not (file := self._engine.warehouse.file):
            return ()
        folder = self._build.store_folder
        ways = [file, Path(os.path.relpath(file, folder))] if folder and Path(folder).anchor == file.anchor else [file]
        return tuple(digest(each.parts)[:8] for each in ways)

    def _check_file(self, plan: Plan) -> None:
        """The ledger goes by a table's name, so the receipts of one file would pass for the other's."""
        specs, own = self._engine.specs, set(self._paths)
        for node in (node for node in plan.parents if node in specs.tables and not self._build.force):
            if (built := self._ledger.last_build(specs[node])) and built.paths and own.isdisjoint(built.paths):
                raise Refused(
                    f"The store knows {display_name(node)} from another database file of the same name. Give each "
                    "file its own name or its own DBT_RUNNER_STORE. If you have moved the file, run once with "
                    "`--force --reuse none`."
                )

    def _guard_draining(self, plan: Plan, starving: Starving) -> None:
        guard = DrainGuard(self._engine, plan, self._order, starving)
        guard.check(self._replaceable_among)
        self._watch.before_emptying = guard.before_emptying

    def _forget(self, keys: Collection[str] | None) -> None:
        """Another run has written these tables, or any."""
        self._ledger.forget(keys)
        self._engine.note_written([name for key in keys or () if len(name := self._claimed.get(key, ())) == 3])
        self._observer.stamps.forget_all() if keys is None else self._observer.stamps.forget_keys(keys)

    def _announce(self, plan: Plan) -> None:
        self._channel.ask(Planned(plan, self._engine.threads, self._matched, self._engine.specs.target))

    def _keeper(self, plan: Plan, triggers: TriggerFlow, draining: Draining) -> Bookkeeper:
        specs = self._engine.specs
        self._watch.sources = self._steps.sources
        self._watch.replaced = {specs[n].table for n in plan.parents if n in specs and specs[n].shape == "table"}
        self._watch.batched = [specs[node].table for node in self._batched(plan)]
        return Bookkeeper(
            order=self._build,
            plan=plan,
            project=self._engine.project,
            specs=specs,
            ledger=self._ledger,
            observer=self._observer,
            turns=self._turns,
            watch=self._watch,
            run_values=RunValues(self._engine, self._build.audit_columns),
            is_fed_triggers=triggers.is_fed,
            draining=draining,
            moved=self._comparison.moved_so_far if isinstance(self._comparison, LedgerComparison) else (),
            with_one_off_vars=check_vars(
                self._engine, plan, self._build, self._order.selection, self._hooks, self._replaceable_among
            ),
            has_window=self._engine.has_window,
            job=self._job,
            values=self._values,
            paths=self._paths,
        )

    def _batched(self, plan: Plan) -> list[str]:
        return [node for node in plan.parents if self._engine.project.nodes[node].is_batched]

    def _run_nodes(self, keeper: Bookkeeper) -> bool:
        executions, plan = self._execute(keeper), keeper.plan
        # dbt gives no result for an ephemeral model that compiles.
        wanted = (node for node in plan.parents if not self._engine.project.nodes[node].is_ephemeral)
        return all(node in executions for node in wanted) and all(
            each.status in GOOD_STATUSES for each in executions.values()
        )

    def _execute(self, keeper: Bookkeeper) -> dict[str, Execution]:
        build, batched = self._build, map(self._engine.specs.__getitem__, self._batched(keeper.plan))
        # The window of an earlier attempt holds only for the tables that it began, and those may be another target's.
        has_begun = any(each and each.request == build.request for each in map(self._ledger.last_build, batched))
        began = build.first_attempt_at if has_begun or build.attempt == 1 else time.time()
        return self._engine.execute(keeper.plan, began, keeper, functools.partial(run_node, keeper))

    def _finish(self) -> Verdict:
        folder, for_supervisor = self._engine.write_artifacts(), self._scratch / "target"
        if not for_supervisor.exists():
            for_supervisor.mkdir()
            for name in (*ARTIFACTS, *self._steps.artifacts):
                shutil.copy(folder / name, for_supervisor)
        return Verdict()
