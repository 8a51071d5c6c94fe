"""A parsed project's way through a run: plan, claim, steps, nodes, steps, artifacts."""

import functools
import gc
import importlib
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.outcome import Refused
from runner.planning.planner import make_plan
from runner.planning.selection import stateful_methods
from runner.project.names import ARTIFACTS
from runner.project.plan import Plan
from runner.protocol import Order, Planned, Ready, Verdict
from runner.worker.channel import Channel
from runner.worker.engine.dbt_core.events import Events
from runner.worker.engine.dbt_core.old_ledger_access import LedgerAccess
from runner.worker.engine.dbt_core.runner import LedgerHooks
from runner.worker.engine.dbt_core.task import Build
from runner.worker.steps import AFTER, BEFORE, Steps


class Building:
    def __init__(self, build: Build, order: Order, channel: Channel, events: Events, scratch: Path) -> None:
        self.has_begun = False
        self._build = build
        self._order = order
        self._channel = channel
        self._events = events
        self._scratch = scratch
        self._matched = order.build.matched if order.build else {}

    @functools.cached_property
    def _ledger(self) -> LedgerAccess:
        return LedgerAccess(self._build.task, self._build.project, self._channel, self._order.build, self._get_ready)

    @functools.cached_property
    def _steps(self) -> Steps:
        return Steps(self._build, self._order, self._ledger, self._events, self._channel, self._scratch)

    def plan(self) -> Plan:
        project, compare = self._build.project, functools.partial(self._ledger.comparison, self._steps.freshness_of)
        comparison = project.answer_states_with(compare)
        plan = make_plan(project, self._order.selection, comparison, missing_among=self._ledger.missing_among)
        self._matched = comparison.matched
        self._steps.note_plan(plan)
        return replace(plan, steps=self._steps.ids, warnings=plan.warnings + self._check_window(plan))

    def _check_window(self, plan: Plan) -> list[str]:
        if not (plan.nodes and self._build.has_window) or self._ledger.is_window_read(plan, self._steps.hooks):
            return []
        idle = "--event-time-start would backfill nothing: no named model is a microbatch model or reads the window."
        if self._order.selection.nodes:
            # It may be one task of a group, all of which are given the window.
            return [idle]
        raise Refused(f"{idle} Name the microbatch model to backfill. For another kind of model, use --full-refresh.")

    def _outline(self) -> Plan:
        project = self._build.project
        plan = make_plan(project, self._order.selection, project.answer_states_with(self._ledger.outline), True)
        self._steps.note_plan(plan)
        return replace(plan, steps=self._steps.ids, unresolved=[])

    def run(self, volatile_files: set[str]) -> Verdict:
        build, ledger, steps, order = self._build, self._ledger, self._steps, self._order.build
        assert order
        if build.project.is_sampled and order.triggers:
            raise Refused("--empty and --sample build no real data, so they must not consume a trigger. Check `.env`.")
        self._channel.on_others = ledger.turns.hear
        # Planning comes first, so that a bad selection is refused whatever the state of the warehouse.
        methods = stateful_methods(build.project, self._order.selection)
        if "source_status" in methods or (methods and self._order.before):
            outline = self._outline()
            # What has changed depends on what the steps load.
            ledger.have_warehouse_alone()
            if not steps.run(BEFORE):
                self._announce(outline)
                return self._finish()
        plan = self.plan()
        build.undo_one_off_configs([node.unique_id for node in plan.nodes if node.reason == "upstream"], volatile_files)
        plan = ledger.mark_trigger_readers(plan, steps.hooks) if order.triggers else plan
        self._get_ready()
        ledger.open(plan, steps.hooks_to_come)
        ledger.keep_one_off_vars_from_ancestors(plan, steps.hooks)
        if first := ledger.triggers_to_serve_first(plan):
            return Verdict(serve_first=first)
        self._announce(plan)
        if "source_status" in methods:
            steps.warn_of_stale_sources()
        if steps.run(BEFORE) and self._run_nodes(plan):
            steps.run(AFTER)
        return self._finish()

    def _get_ready(self) -> None:
        if self.has_begun or not (order := self._order.build):
            return
        # Every node's SQL will be read, and from here on the worker often waits for storage.
        threading.Thread(target=importlib.import_module, args=["runner.sql.reader"], daemon=True).start()
        self._channel.ask(Ready(self._build.invocation_id, self._build.bigquery_target))
        self._build.meter_queries(order.labels, self._events)
        self._build.speed_up_lookups()
        self.has_begun = True
        # What importing, parsing and planning made stays alive, so the collector need never visit it.
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()

    def _announce(self, plan: Plan) -> None:
        self._channel.ask(Planned(plan, self._build.task.config.threads, self._matched))

    def _run_nodes(self, plan: Plan) -> bool:
        build, ledger, order = self._build, self._ledger, self._order.build
        assert order
        if not plan.nodes:
            return True
        hooks = self._hooks(build.task, ledger.bookkeeper(plan), self._events, ledger.relations, ledger.jinja_queries())
        build.run(plan, order.first_attempt_at, self._events, hooks, ledger.turns)
        return build.has_succeeded

    def _hooks(self, *parts: Any) -> LedgerHooks:
        return LedgerHooks(*parts)

    def _finish(self) -> Verdict:
        folder, for_supervisor = self._build.write_artifacts(), self._scratch / "target"
        if not for_supervisor.exists():
            for_supervisor.mkdir()
            for name in (*ARTIFACTS, *self._steps.artifacts):
                shutil.copy(folder / name, for_supervisor)
        return Verdict()
