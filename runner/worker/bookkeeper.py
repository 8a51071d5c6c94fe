"""Gathers what a node's rule needs and keeps what it leaves, with all that the nodes of one build share."""

import functools
import statistics
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from dataclasses import replace as amend

from msgspec.structs import replace

from runner.project.graph import Project
from runner.project.names import TRIGGERS_VARIABLE
from runner.project.node import Compiled, NodeSpec, Relation, key_of, label_of
from runner.project.plan import (
    NodeResult,
    Plan,
    is_failure,
    is_good,
    kind_of,
    reachable,
)
from runner.project.reasons import Explanation, Why
from runner.project.trace import TRIGGERS
from runner.protocol import BuildOrder, LogLine, Suspects
from runner.records import Appends, Batch, Built, Trace, digest
from runner.reuse.appends import settle, under_origin
from runner.reuse.batches import BatchRule, Between, Route
from runner.reuse.currency import Action, Decision, Observation, RequestState
from runner.reuse.receipts import ReceiptRule
from runner.reuse.rules import NodeState, Rule
from runner.sql import Name
from runner.worker.build_after import may_lag, revisions_above
from runner.worker.changes.values import JobValues
from runner.worker.claims import Turns
from runner.worker.draining import Draining
from runner.worker.engine.base import Execution, Specs, Task
from runner.worker.ledger import LedgerCache
from runner.worker.lineage import Lineage, RunValues
from runner.worker.missing import Boundary, Missing
from runner.worker.observe import Observer
from runner.worker.one_off import OneOffGuard, lacks_uploads_of
from runner.worker.watch import Watch


@dataclass
class Visit:
    """How far a node got. One that fails to compile is neither seen nor decided."""

    rule: Rule
    seen: Observation | None = None
    decision: Decision | None = None

    def explain(self, execution: Execution) -> NodeResult:
        result, decision = NodeResult(status=execution.status), self.decision
        if not (decision and self.seen) or decision.action is Action.FAIL:
            return result
        result["why"] = str(decision.reason)
        if decision.reuses and is_good(result):
            earlier = decision.reused
            # Only the project's hooks and dbt's artifact are told otherwise.
            result["status"] = "success" if execution.status == "no-op" else execution.status
            result["reused_from"] = earlier.run_id if earlier and earlier.run_id else "an earlier run"
            result["saved_seconds"] = earlier.seconds if earlier else 0
            result["saved_bytes"] = earlier.bytes_billed if earlier else 0
        elif self.seen.audit_candidates and decision.reason == self.seen.impurity:
            result["audit_candidates"] = list(self.seen.audit_candidates)
        return result


@dataclass(kw_only=True)
class Bookkeeper:
    order: BuildOrder
    plan: Plan
    project: Project
    specs: Specs
    ledger: LedgerCache
    observer: Observer
    turns: Turns
    watch: Watch
    run_values: RunValues
    # The list of triggers may reach a node other than by `env_var` as it is compiled.
    is_fed_triggers: Callable[[str], bool]
    draining: Draining
    values: JobValues
    # Tables whose own stamps a `state:` term found to have moved.
    moved: Collection[str] = ()
    # The nodes whose code the run's one-off vars reach.
    with_one_off_vars: Collection[str] = ()
    # As in `Built`.
    job: str = ""
    # Digests of the paths of the database's file.
    paths: tuple[str, ...] = ()
    has_window: bool = False
    # What is really sent of a node's statements.
    as_sent: Callable[[Compiled], Compiled] = lambda compiled: compiled

    def __post_init__(self) -> None:
        order = self.order
        if self.project.is_sampled:
            # Its rows serve no one.
            self.order = replace(order, caller=[uuid.uuid4().hex])
        self._is_backfill = self.has_window or bool(order.override.vars or order.override.variables)
        forbids_lag = bool(order.triggers) or self._is_backfill or order.is_refresh
        self._request = RequestState(order.request, time.time(), forbids_lag, self.watch.suspects, order.was_complete)
        self._planned = {node.unique_id: node for node in self.plan.nodes}
        self._missing = Missing(self.specs, self.ledger, self.observer, order)
        self._boundary = Boundary(self.plan, self.project, self._missing)
        self._writers = {key_of(name): node for node, name in self.specs.tables.items()}
        self._inputs: dict[str, list[str]] = {}
        self._left: set[str] = set()
        self._compiled: set[str] = set()
        self.watch.before_rewriting = self._before_rewriting
        # By key: the build of each table that this run is done with.
        self._finished: dict[str, Built] = {}
        self._lineage = Lineage(self.plan, self.project, self.specs, self.ledger, self.run_values, order.request)
        self._guard = OneOffGuard(
            order=order,
            specs=self.specs,
            shaped=self.watch.shaped,
            has_nothing_to_lose=self._missing.has_nothing_to_lose,
            exists=lambda name: self.observer.stamps.of(Relation(name)).kind != "missing",
        )

    def after_start_hooks(self) -> None:
        """They may have written any table. The sources take longest to stamp, so all are asked for at once."""
        self.watch.after_loading()
        if self.order.attempt > 1:
            # The end of this attempt would pass over the rows that have come since an earlier one built these.
            tables = (self.specs[node] for node in self._planned if node in self.specs.tables)
            marked = (
                node for node in tables if node.accumulates and self.draining.marking_at_end(node.unique_id, True)
            )
            self.watch.suspect({key for node in marked for key in self._lineage.inputs_of(node)} - {*self._writers})
        declared = (name for node in self._planned if node in self.specs for name in self.specs[node].declared)
        self.observer.stamps.ask_for(Relation(name) for name in declared if key_of(name) not in self._writers)

    def usual_seconds(self, nodes: Collection[str]) -> dict[str, float]:
        """By their last builds. A node with none is taken to be like the others."""
        builds = {node: self.ledger.last_build(self.specs[node]) for node in nodes if node in self.specs}
        known = {node: built.seconds for node, built in builds.items() if built and built.seconds}
        typical = statistics.median(known.values()) if known else 1
        return {node: known.get(node, typical if node in builds else 0) for node in nodes}

    def note_skipped(self, task: Task, window: Sequence[Batch]) -> None:
        if not self.turns.is_held_up(task.unique_id):
            node = self.recall(task.unique_id)
            self.ledger.save(node.key, self._batch_rule(node, task).skipped(window))

    def recall(self, unique_id: str) -> NodeSpec:
        """Read again those of its records that an earlier ticket has written meanwhile."""
        node = self.specs[unique_id]
        self.ledger.fetch(self.specs[each].key for each in (unique_id, *node.parents))
        return node

    def reason_to_leave(self, node: NodeSpec) -> Explanation | None:
        """Why an added node is neither built nor checked."""
        if self._planned[node.unique_id].is_named or not (why := self._why_left(node)):
            return None
        self._left.add(node.unique_id)
        if why is Why.LOADED_ELSEWHERE:
            said = f"{label_of(node.table)} is a seed and a source, and the seed is not known to have written it last."
            self.ledger.line.send(
                LogLine("WARNING", f"{said} It is left as it is. Name the seed in the selection to load it.")
            )
        return Explanation(why)

    def _why_left(self, node: NodeSpec) -> Why | None:
        planned, table = self._planned[node.unique_id], self.ledger.table(node.key)
        if node.is_test:
            return Why.TABLE_LEFT if self._left.intersection(node.parents) else None
        if self.project.is_sampled and self.observer.own(node).kind != "missing":
            return Why.NO_REAL_DATA
        has_one_off_vars = node.unique_id in self.with_one_off_vars
        is_missing = self._missing.has_nothing_to_lose if has_one_off_vars else self._missing.is_no_stop
        # A view that was missing for want of its tables still has its old definition.
        builds = (self._finished.get(self.specs[each].key) for each in node.parents if node.may_pass_reads_on)
        is_repaired = any(each and each.run_id == self.order.run_id for each in builds)
        if (planned.is_stop or has_one_off_vars) and not (is_repaired or is_missing(node)):
            return Why.BUILT_MEANWHILE
        if planned.is_behind_source and (own := self.observer.own(node)).kind != "missing":
            return None if table.is_dirty or (table.built and table.built.stamp == own.stamp) else Why.LOADED_ELSEWHERE
        return None

    def _is_sample(self, node: NodeSpec) -> bool:
        table = self.ledger.table(node.key)
        own = self.observer.own(node) if table.is_sample and not node.is_test else None
        return bool(own and table.is_still_sample(own.stamp, own.content))

    def _may_be_real(self, node: NodeSpec) -> bool:
        """A sample's build was killed. Its rows may be that build's, or a history that someone has put there since."""
        table = self.ledger.table(node.key)
        is_unstamped = node.shape == "incremental" and not (table.built and table.built.stamp)
        return is_unstamped and self._is_sample(node) and self.observer.own(node).kind != "missing"

    def reason_to_fail(self, node: NodeSpec) -> Explanation | None:
        if lost := self._boundary.lost_stop(node):
            return Explanation(Why.STOP_LOST, label_of(lost.table))
        is_accepted = self.order.force and self._planned[node.unique_id].is_named
        return Explanation(Why.SAMPLE_IN_DOUBT) if self._may_be_real(node) and not is_accepted else None

    def reason_to_distrust(self, node: NodeSpec) -> Explanation | None:
        """A claim that comes late cannot keep a later run off a table that this one has finished with."""
        late = self.turns.late_reads.get(node.unique_id, {})
        for key, record in self.ledger.stored(late.keys() & self._finished.keys()).items():
            built, own = None if record.table.is_dirty else record.table.built, self._finished[key]
            # The same code and values give the same table, at most with newer rows.
            if not (built and (built.revision == own.revision or built.stamp == own.stamp)):
                return Explanation(Why.OVERTAKEN, late[key])
        return None

    def _before_rewriting(self, holder: str, tables: Collection[Name]) -> None:
        """A node's Jinja may take out its rows as it is compiled, before any rule has marked its record."""
        if holder not in self._compiled and self.specs.tables.get(holder) in tables:
            key = self.specs[holder].key
            if not (table := self.ledger.table(key)).is_cleared:
                self.ledger.save(key, replace(table, is_cleared=True), is_awaited=True)

    def must_start_afresh(self, node: NodeSpec) -> bool:
        if self.project.is_sampled or kind_of(node.unique_id) not in ("model", "snapshot"):
            return False
        # A backfill loads only a part. It adds to what is there, and the table is real from then on.
        is_partial = self.has_window and self.project.nodes[node.unique_id].is_batched
        is_backfill = is_partial and self._planned[node.unique_id].is_named
        return not is_backfill and self._is_sample(node) and not self._may_be_real(node)

    def state_of(self, node: NodeSpec) -> NodeState:
        planned, observer = self._planned[node.unique_id], self.observer
        named, is_sampled = Why.NAMED if planned.is_named else None, self.project.is_sampled
        reads_one_off_vars = node.unique_id in self.with_one_off_vars
        is_stand_in = node.unique_id in self._boundary.beyond and not node.is_test
        return NodeState(
            node=node,
            order=self.order,
            request=self._request,
            table=self.ledger.table(node.key),
            earlier=self.ledger.built(node),
            must_build={"none": Why.NO_REUSE, "upstream": named, "all": None}[self.order.reuse],
            parent_revisions=self.ledger.parent_revisions(self.specs[parent] for parent in node.parents),
            revisions_above=revisions_above(node, self._lineage, self.draining) if node.stands_for else "",
            has_failed=not node.is_test and self.ledger.has_failed(node.key),
            is_modified=node.unique_id in self.moved,
            # Under --empty and --sample an added node is built only if it is missing.
            leaves_sample=is_sampled and not node.is_test and (not planned.is_named or self._is_sample(node)),
            is_stand_in=is_stand_in,
            is_sampled=is_sampled,
            job=self.job,
            target=self.specs.target,
            paths=self.paths,
            tests_due=[] if node.is_test else self._boundary.tests_due(node),
            is_named=planned.is_named,
            reads_one_off_vars=reads_one_off_vars,
            is_one_off=is_sampled or reads_one_off_vars or (planned.is_named and self._is_backfill),
            describe=lambda: observer.own(node),
            look=lambda: observer.look_at(node),
            recipe_by=functools.partial(self.specs.recipe, node.unique_id),
            reader_of_run_value=functools.partial(self._lineage.reader_of_run_value, node.unique_id),
            reader_by_name=functools.partial(self._lineage.reader_by_name, node.unique_id),
            rewritten_at_start=self.watch.set_up.has_rewritten,
            keep=functools.partial(self.ledger.save, node.key),
        )

    def rule_for(self, node: NodeSpec, task: Task) -> Rule:
        if task.is_batched:
            return self._batch_rule(node, task)
        if node.shape != "incremental" or node.starts_afresh:
            return Rule(self.state_of(node))
        planned = self._planned[node.unique_id]
        is_fed = self.is_fed_triggers(node.unique_id) or any(self._planned[n].reads_triggers for n in planned.parents)
        return ReceiptRule(
            self.state_of(node),
            known=self.receipts_of(node),
            settle=functools.partial(self._settled, node),
            definitions_of=functools.partial(self.specs.definitions_of, node.unique_id),
            new_job=self.observer.warehouse.new_job,
            repeat_of=functools.partial(self.project.repeat_of, node.unique_id),
            suspects=self.watch.suspects,
            above=functools.cache(functools.partial(self._lineage.above, node)),
            reads_triggers=is_fed,
            is_fed_triggers=lambda: any(
                map(self.is_fed_triggers, reachable([node.unique_id], lambda n: self._planned[n].parents))
            ),
            is_refresh=task.is_refresh,
            is_marked_at_end=lambda: bool(self.draining.marking_at_end(node.unique_id, False)),
        )

    def receipts_of(self, node: NodeSpec) -> Appends:
        known = self.ledger.table(node.key).appends
        if known and self.project.is_trimmed(node.unique_id):
            # That it has shrunk says nothing of the rows that landed.
            known = replace(known, rows=None)
        return under_origin(self._settled(node, known), self.order.origin, self.order.triggers) if known else Appends()

    def _settled(self, node: NodeSpec, known: Appends) -> Appends:
        warehouse = self.observer.warehouse
        return settle(known, self.observer.look_at(node), lambda receipt: warehouse.has_landed(receipt.job, node.table))

    def _batch_rule(self, node: NodeSpec, task: Task) -> BatchRule:
        nodes = self.project.nodes
        above = reachable(nodes[node.unique_id].parents, lambda n: () if nodes[n].is_batched else nodes[n].parents)
        tables = {each: self.specs[each] for each in above if each in self.specs.tables}
        batched = [each for each in tables if nodes[each].is_batched]
        self.ledger.fetch(each.key for each in tables.values() if batched)
        paid = {each: batches for each in batched if (batches := self.ledger.table(tables[each].key).batches)}

        def between(parent: str) -> list[Between]:
            """They may be stops, on slower schedules."""
            below = functools.cache(self.draining.below)
            stored = [each for each in below(parent) & tables.keys() if not tables[each].may_pass_reads_on]
            builds = {each: built for each in stored if (built := self.ledger.last_build(tables[each])) and built.at}
            stamps = {tables[each].key: built.stamp for each, built in builds.items()}
            stamps[tables[parent].key] = last.stamp if (last := self.ledger.built(tables[parent])) else ""
            found = []
            for each, built in builds.items():
                read = [stamps[key] and stamps[key] == built.inputs[key] for key in stamps.keys() & built.inputs.keys()]
                higher = [tables[other].key for other in builds if each in below(other)]
                found.append(Between(tables[each].key, built.at, higher, bool(read) and all(read)))
            return found

        routes = {each: between(each) for each in paid if paid[each].paid_at}
        return BatchRule(
            self.state_of(node),
            late_above={key: span for batches in paid.values() for key, span in batches.late.items()},
            routes={key: Route(at, routes[each]) for each in routes for key, at in paid[each].paid_at.items()},
            within=task.batches_within,
            following=task.batches_following,
            empty_batch_erases=self.observer.warehouse.empty_batch_erases,
        )

    def observe(self, rule: Rule, compiled: Compiled) -> Observation:
        node, compiled, specs = rule.state.node, self.as_sent(compiled), self.specs
        trace = built.trace if (built := self.ledger.last_build(node)) else Trace()
        self._compiled.add(node.unique_id)
        self.watch.forget_stamps(node.unique_id)
        while True:
            changes = self.turns.changes
            seen = self.observer.observe(node, compiled, specs.recipe(node.unique_id, trace))
            labels = {key: found.label for key, found in seen.inputs.items()}
            # A table that was not claimed in advance may have been written while it was being stamped.
            if not (self.turns.await_inputs(node.unique_id, labels) and self.turns.changes != changes):
                break
        is_fed = self._is_from_triggers(node, seen, compiled)
        is_allowed = seen.stands_for and may_lag(
            node, seen, self._lineage, self.watch.set_up, self.draining, self.observer.stamps
        )
        seen = amend(seen, is_from_triggers=is_fed, stands_for=seen.stands_for if is_allowed else 0)
        seen = self._guard.reaching(rule.state, seen, compiled)
        if trace and trace.running and trace != self._traced(node, trace.compiling, trace.running):
            seen = amend(seen, runs_otherwise=True)
        if node.is_test or not rule.needs_own_stamp(seen):
            return seen
        own = self.observer.own(node)
        # A view that cannot be looked into may hide any change below it from its readers.
        return amend(seen, own=own, input_columns="" if own.doubt else seen.input_columns)

    def _is_from_triggers(self, node: NodeSpec, seen: Observation, compiled: Compiled) -> bool:
        specs, built = self.specs, self.ledger.last_build(node)
        may_stage = seen.writes is None or not seen.row_inputs.keys().isdisjoint(map(key_of, seen.writes))
        was_so = built and built.origin and built.recipe.body == seen.recipe.body
        return bool(
            TRIGGERS in compiled.used_by_sql
            or self.watch.from_triggers.reaches(seen.row_inputs)
            or (compiled.pre_hooks and may_stage and seen.has_read_triggers)
            or (not node.is_test and TRIGGERS_VARIABLE in specs.jinja_in_yaml(node.unique_id))
            or (node.never is Why.PYTHON and specs.may_read_triggers(node.unique_id))
            # A loop over an empty list sends nothing, so only the job's own build has shown that route.
            or (was_so and lacks_uploads_of(self.order, built))
        )

    def _traced(self, node: NodeSpec, compiling: frozenset[str], running: frozenset[str]) -> Trace:
        return Trace(compiling, running, digest(self.specs.definitions_of(node.unique_id, running)))

    def decide(self, rule: Rule, seen: Observation, compiled: Compiled) -> Decision:
        if reason := self.reason_to_distrust(rule.state.node) or self._guard.objection(rule, seen):
            return Decision(Action.FAIL, reason)
        decision = rule.decide(seen, compiled)
        if decision.reason.why in (Why.MAY_LAG, Why.HAS_APPENDED):
            self.watch.has_passed_over = True
        self._guard.note(rule.state, seen, decision)
        return decision

    def record(self, visit: Visit, execution: Execution) -> None:
        rule, seen, decision = visit.rule, visit.seen, visit.decision
        node, ledger, stamps = rule.state.node, self.ledger, self.observer.stamps
        executed = seen if decision and decision.executes else None
        self.watch.forget_stamps(node.unique_id)
        if executed and not node.is_test:
            stamps.forget_all() if executed.writes is None else stamps.forget([node.table])
        self._inputs[node.unique_id] = list(seen.inputs if seen else map(key_of, node.declared))
        has_passed = execution.status in ("success", "pass", "warn")
        built = self._as_built(rule, executed, execution) if executed and has_passed else None
        if node.is_test:
            ledger.note_test_done(node)
        if decision and decision.renewed:
            ledger.save_built(node, self._with_uptake(rule, decision.renewed))
        elif node.is_test and (built or not has_passed):
            ledger.save_built(node, built)
        elif executed:
            ledger.save(node.key, rule.completed(self._with_uptake(rule, built)) if built else rule.failed(executed))
        if node.is_test and has_passed:
            ledger.note_pass(node, (self.specs[parent].key for parent in node.parents))
        if not node.is_test and (finished := ledger.built(node)):
            self._finished[node.key] = finished
        if is_failure({"status": execution.status}):
            self._note_failure(node)

    def _with_uptake(self, rule: Rule, built: Built) -> Built:
        if rule.state.node.is_test or not built.trace:
            return built
        return self.values.noted_in(built, rule.state.node, rule.state.table.built, self.observer.stamps)

    def _as_built(self, rule: Rule, seen: Observation, execution: Execution) -> Built:
        node, observer, begun = rule.state.node, self.observer, rule.begun(seen)
        after = None if node.is_test else observer.own(node)
        written = [Relation(name) for name in seen.writes or () if key_of(name) in seen.inputs]
        stamped = {each.key: observer.input(each, observer.stamps.of(each)).stamp for each in written}
        # "Then or now": rows that were in a streaming buffer leave it without a trace.
        had_doubt = any(found.doubt for found in seen.inputs.values()) and not seen.input_columns
        sent = amend(execution, referenced=()) if seen.input_columns else execution
        is_shown = not (had_doubt or (after and after.doubt)) and observer.has_seen_all(node, seen, sent)
        looks_the_same = after and seen.own and seen.own.kind == "table" and after.content == seen.own.content
        is_settled = bool(looks_the_same and (execution.rows_affected == 0 or observer.warehouse.hashes_rows))
        is_unharmed = is_settled and rule.state.table.is_whole and not (seen.clears_itself or seen.is_anew)
        trace = self._traced(node, seen.used, execution.used)
        return replace(
            begun,
            trace=trace,
            recipe=rule.state.recipe_by(trace),
            statement=seen.statement if is_shown else "",
            inputs=begun.inputs | stamped,
            stamp=after.stamp if after else "",
            content=after.content if after and rule.state.leaves_sample else "",
            fittings=after.fittings() if after and node.has_fittings else frozenset(),
            is_settled=is_settled,
            is_sampled=begun.is_sampled and not is_unharmed,
            seconds=round(execution.seconds, 3),
            bytes_billed=execution.bytes_billed,
            has_warned=execution.status == "warn",
        )

    def _note_failure(self, failed: NodeSpec) -> None:
        """Someone may mend the sources above it, and the tables between may no longer lag behind them."""

        def above(node: str) -> list[str]:
            by_name = (self._writers.get(key) for key in self._inputs.get(node, ()))
            return [*self.project.nodes[node].parents, *filter(None, by_name)]

        lineage = reachable([failed.unique_id], above)
        keys = {key for node in lineage for key in self._inputs.get(node, ())}
        keys.update(self.specs[node].key for node in lineage - {failed.unique_id} if node in self.specs.tables)
        self.ledger.line.send(Suspects(sorted(keys - self._writers.keys())))
        for key in keys & self._writers.keys():
            is_tested = failed.is_test and key in self._inputs[failed.unique_id]
            if self.specs[self._writers[key]].stands_for or (is_tested and self.ledger.has_table(key)):
                self.ledger.save_failure(key)
