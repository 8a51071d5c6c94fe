"""Gathers what a node's rule needs and keeps what it leaves, with all that the nodes of one build share."""

import statistics
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from dataclasses import replace as amend

from msgspec.structs import replace

from runner.project.graph import Project
from runner.project.node import Compiled, NodeSpec, Relation, key_of, label_of
from runner.project.plan import NodeResult, Plan, is_failure, is_good, is_test, kind_of, reachable
from runner.project.reasons import Explanation, Why
from runner.protocol import BuildOrder, LogLine, Suspects
from runner.records import Built, TableRecord
from runner.reuse.currency import Action, Decision, Observation, RequestState, loaded
from runner.reuse.rules import AppendRule, BatchRule, Leaves, NodeState, Rule
from runner.sql import Name
from runner.warehouse.base import Description
from runner.worker.claims import Turns
from runner.worker.engine.base import Execution, Specs
from runner.worker.ledger import LedgerCache
from runner.worker.observe import Observer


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
            result["reused_from"] = earlier.run_id if earlier and earlier.run_id else "an earlier run"
            result["saved_seconds"] = earlier.seconds if earlier else 0
            result["saved_bytes"] = earlier.bytes_billed if earlier else 0
        elif self.seen.audit_candidates and decision.reason is self.seen.impurity:
            result["audit_candidates"] = list(self.seen.audit_candidates)
        return result


def lacks_real_table(record: TableRecord, table: Description, order: BuildOrder) -> bool:
    """A sample is as good as no table, and one that this request has made is still its own to finish and test."""
    built, is_sample = record.built, record.is_still_sample(table.stamp) and not record.is_stand_in
    is_own = built and built.request == order.request and (record.is_dirty or built.stamp == table.stamp)
    return table.kind == "missing" or is_sample or bool(is_own and not order.was_complete)


def holds_a_load(node: NodeSpec, record: TableRecord, order: BuildOrder) -> bool:
    """An incremental sample that an earlier request made of real rows, and to which a backfill must add."""
    built = None if record.is_dirty or node.shape != "incremental" else record.built
    return bool(built and built.request != order.request and built.recipe.values == node.recipe.values)


@dataclass(kw_only=True)
class Bookkeeper:
    order: BuildOrder
    plan: Plan
    project: Project
    specs: Specs
    ledger: LedgerCache
    observer: Observer
    turns: Turns
    # For each source upstream of a failure: the attempt in which that happened.
    suspects: Mapping[str, int]
    # The list of triggers may reach a node other than by `env_var` as it is compiled.
    is_fed_triggers: Callable[[str], bool]
    # Tables whose own stamps a `state:` term found to have moved.
    moved: Collection[str] = ()
    # The added ancestors that the run's one-off vars reach. What it builds of them is only a sample.
    with_one_off_vars: Collection[str] = ()
    has_window: bool = False
    # What is really sent of a node's statements.
    as_sent: Callable[[Compiled], Compiled] = lambda compiled: compiled

    def __post_init__(self) -> None:
        order = self.order
        if self.project.is_sampled:
            # Its rows serve no one.
            self.order = replace(order, caller=[uuid.uuid4().hex])
        self._request = RequestState(
            order.request, time.time(), bool(order.triggers), self.suspects, order.was_complete
        )
        self._planned = {node.unique_id: node for node in self.plan.nodes}
        named = (node.unique_id for node in self.plan.nodes if node.is_named and not is_test(node.unique_id))
        own = reachable(named, lambda node: (n for n in self._planned[node].parents if not self._planned[n].is_stop))
        stops = (node.unique_id for node in self.plan.nodes if node.is_stop)
        # These are another job's, and are planned only because a table at the boundary is missing.
        self._beyond = reachable(stops, lambda node: self._planned[node].parents) - own
        self._writers = {key_of(name): node for node, name in self.specs.tables.items()}
        self._inputs: dict[str, list[str]] = {}
        self._left: set[str] = set()

    def after_start_hooks(self) -> None:
        """They may have written any table. The sources take longest to stamp, so all are asked for at once."""
        self.observer.stamps.forget_all()
        declared = (name for node in self._planned if node in self.specs for name in self.specs[node].declared)
        self.observer.stamps.ask_for(Relation(name) for name in declared if key_of(name) not in self._writers)

    def usual_seconds(self, nodes: Collection[str]) -> dict[str, float]:
        """By their last builds. A node with none is taken to be like the others."""
        builds = {node: self.ledger.last_build(self.specs[node]) for node in nodes if node in self.specs}
        known = {node: built.seconds for node, built in builds.items() if built and built.seconds}
        typical = statistics.median(known.values()) if known else 1
        return {node: known.get(node, typical if node in builds else 0) for node in nodes}

    def await_asked(self, unique_id: str, sql: str, table: Name) -> None:
        if not self.turns.is_exclusive:
            asked = [Relation(self.observer.warehouse.resolve(table))] if table else self.observer.read_by(sql)
            self.turns.await_inputs(unique_id, {relation.key: label_of(relation.name) for relation in asked})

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
        if self.project.is_sampled and node.shape != "routine" and self.observer.own(node).kind != "missing":
            return Why.NO_REAL_DATA
        was_missing = planned.is_stop or node.unique_id in self.with_one_off_vars
        if was_missing and not lacks_real_table(table, self.observer.own(node), self.order):
            return Why.BUILT_MEANWHILE
        if planned.is_behind_source and (own := self.observer.own(node)).kind != "missing":
            return None if table.is_dirty or (table.built and table.built.stamp == own.stamp) else Why.LOADED_ELSEWHERE
        return None

    def _is_sample(self, node: NodeSpec) -> bool:
        table = self.ledger.table(node.key)
        return table.is_sample and not node.is_test and table.is_still_sample(self.observer.own(node).stamp)

    def _may_be_real(self, node: NodeSpec) -> bool:
        """A sample's build was killed. Its rows may be that build's, or a history that someone has put there since."""
        table = self.ledger.table(node.key)
        is_unstamped = node.shape == "incremental" and not (table.built and table.built.stamp)
        return is_unstamped and self._is_sample(node) and self.observer.own(node).kind != "missing"

    def reason_to_fail(self, node: NodeSpec) -> Explanation | None:
        is_accepted = self.order.force and self._planned[node.unique_id].is_named
        return Explanation(Why.SAMPLE_IN_DOUBT) if self._may_be_real(node) and not is_accepted else None

    def must_start_afresh(self, node: NodeSpec) -> bool:
        if self.project.is_sampled or kind_of(node.unique_id) not in ("model", "snapshot"):
            return False
        # A backfill loads only a part. It adds to what is there, and the table is real from then on.
        has_vars = bool(self.order.one_off_vars) and holds_a_load(node, self.ledger.table(node.key), self.order)
        is_partial = has_vars or (self.has_window and self.project.nodes[node.unique_id].is_batched)
        is_backfill = is_partial and self._planned[node.unique_id].is_named
        return not is_backfill and self._is_sample(node) and not self._may_be_real(node)

    def _what_it_leaves(self, node: NodeSpec) -> Leaves:
        # Under --empty and --sample an added node is built only if it is missing.
        is_sampled = self.project.is_sampled and (not self._planned[node.unique_id].is_named or self._is_sample(node))
        if (is_sampled and not node.is_test) or node.unique_id in self.with_one_off_vars:
            return Leaves.SAMPLE
        if node.unique_id in self._beyond and (self._is_sample(node) or self.observer.own(node).kind == "missing"):
            return Leaves.STAND_IN
        return Leaves.TABLE

    def rule_for(self, node: NodeSpec, is_batched: bool, is_refresh: bool) -> Rule:
        unique_id, table = node.unique_id, self.ledger.table(node.key)
        planned = self._planned[unique_id]
        named = Why.NAMED if planned.is_named else None
        state = NodeState(
            node=node,
            order=self.order,
            request=self._request,
            table=table,
            earlier=self.ledger.built(node),
            must_build={"none": Why.NO_REUSE, "upstream": named, "all": None}[self.order.reuse],
            parent_revisions=self.ledger.parent_revisions(self.specs[parent] for parent in node.parents),
            is_modified=unique_id in self.moved,
            leaves=self._what_it_leaves(node),
            is_one_off=planned.is_named and (self.has_window or bool(self.order.one_off_vars)),
            describe=lambda: self.observer.own(node),
            count=lambda: self.observer.warehouse.table(node.table, count_rows=True),
        )
        if is_batched:
            return BatchRule(state, self.project.is_sampled)
        if kind_of(unique_id) == "model" and not node.starts_afresh and self.project.is_blind_append(unique_id):
            is_fed = self.is_fed_triggers(unique_id) or any(
                self._planned[each].reads_triggers for each in planned.parents
            )
            return AppendRule(state, is_fed, is_refresh, self._is_reloaded(node, table.built))
        return Rule(state)

    def _is_reloaded(self, node: NodeSpec, built: Built | None) -> bool:
        """Since it was built, a step of this request has loaded other rows into a source above it."""
        if not self.suspects:
            return False
        attempt = built.attempt if built and built.request == self.order.request else 0
        above = reachable([node.unique_id], lambda each: self.project.nodes[each].parents)
        keys = (key_of(name) for each in above if each in self.specs for name in self.specs[each].declared)
        return any(self.suspects.get(loaded(key), 0) > attempt for key in keys)

    def observe(self, rule: Rule, compiled: Compiled) -> Observation:
        node, compiled = rule.state.node, self.as_sent(compiled)
        if compiled.queries and not node.is_test:
            # Its Jinja may have written its own table.
            self.observer.stamps.forget([node.table])
        while True:
            changes = self.turns.changes
            seen = self.observer.observe(node, compiled)
            labels = {key: found.label for key, found in seen.inputs.items()}
            # A table that was not claimed in advance may have been written while it was being stamped.
            if not (self.turns.await_inputs(node.unique_id, labels) and self.turns.changes != changes):
                break
        if node.is_test or not rule.needs_own_stamp(seen):
            return seen
        own = self.observer.own(node)
        # A view that cannot be looked into may hide any change below it from its readers.
        return amend(seen, own=own, input_columns="" if own.doubt else seen.input_columns)

    def record(self, visit: Visit, execution: Execution) -> None:
        rule, seen, decision = visit.rule, visit.seen, visit.decision
        node, ledger, stamps = rule.state.node, self.ledger, self.observer.stamps
        executed = seen if decision and decision.executes else None
        if seen and (executed or seen.writes):
            own = [] if node.is_test else [node.table]
            stamps.forget_all() if seen.writes is None else stamps.forget([*own, *seen.writes])
        self._inputs[node.unique_id] = list(seen.inputs if seen else map(key_of, node.declared))
        has_passed = execution.status in ("success", "pass", "warn")
        built = self._as_built(rule, executed, execution) if executed and has_passed else None
        if node.is_test:
            ledger.note_test_done(node)
        if decision and decision.renewed:
            ledger.save_built(node, decision.renewed)
        elif node.is_test and (built or not has_passed):
            ledger.save_built(node, built)
        elif executed:
            table = ledger.table(node.key)
            ledger.save(node.key, rule.completed(table, built) if built else rule.failed(table, executed))
        if is_failure({"status": execution.status}):
            self._note_failure(node)

    def _as_built(self, rule: Rule, seen: Observation, execution: Execution) -> Built:
        node, observer, begun = rule.state.node, self.observer, rule.begun(seen)
        after = None if node.is_test else observer.own(node)
        written = [Relation(name) for name in seen.writes or () if key_of(name) in seen.inputs]
        stamped = {each.key: observer.input(each, observer.stamps.of(each)).stamp for each in written}
        # "Then or now": rows that were in a streaming buffer leave it without a trace.
        had_doubt = any(found.doubt for found in seen.inputs.values())
        read_unseen = any(_is_unseen(node, seen, observer.warehouse.resolve(name)) for name in execution.referenced)
        is_shown = (seen.input_columns or not (had_doubt or read_unseen)) and not (after and after.doubt)
        looks_the_same = after and seen.own and seen.own.kind == "table" and after.content == seen.own.content
        return replace(
            begun,
            statement=seen.statement if is_shown else "",
            inputs=begun.inputs | stamped,
            stamp=after.stamp if after else "",
            is_settled=bool(looks_the_same and (execution.rows_affected == 0 or not seen.may_churn)),
            seconds=round(execution.seconds, 3),
            bytes_billed=execution.bytes_billed,
            has_warned=execution.status == "warn",
        )

    def _note_failure(self, failed: NodeSpec) -> None:
        """Someone may mend the sources above it, and what a failed test has read may no longer lag behind them."""

        def above(node: str) -> list[str]:
            by_name = (self._writers.get(key) for key in self._inputs.get(node, ()))
            return [*self.project.nodes[node].parents, *filter(None, by_name)]

        keys = {key for node in reachable([failed.unique_id], above) for key in self._inputs.get(node, ())}
        self.ledger.line.send(Suspects(sorted(keys - self._writers.keys())))
        for key in self._inputs[failed.unique_id] if failed.shape == "test" else ():
            if key in self._writers and self.specs[self._writers[key]].stands_for:
                self.ledger.save_failure(failed, key)


def _is_unseen(node: NodeSpec, seen: Observation, name: Name) -> bool:
    # dbt's own temporary tables, a script's, and the lookups that it makes for grants.
    is_dbts = name[-1].startswith(f"{node.table[-1]}__dbt") or name[-2].startswith("_")
    is_dbts |= "information_schema" in ".".join(name).lower()
    return not is_dbts and name != node.table and key_of(name) not in seen.inputs
