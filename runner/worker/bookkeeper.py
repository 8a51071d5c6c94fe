"""Gives each planned node its visit, and keeps what the visits of one build have to know of each other."""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from runner.project.node import Blueprint, Rendering, key_of, label_of
from runner.project.plan import WHY_NAMED, WHY_NO_REUSE, NodeResult, Plan, is_failure, is_good, kind_of, reachable
from runner.protocol import BuildOrder, Inheritance, LogLine, Suspects
from runner.records import TableRecord, digest
from runner.reuse.currency import loaded
from runner.sql import Name
from runner.warehouse.base import Description
from runner.worker.ledger import Line
from runner.worker.lookahead import Lookahead
from runner.worker.visits import AppendVisit, BatchVisit, NodeRun, Surroundings, Visit


@dataclass(frozen=True)
class Subject:
    """What the bookkeeper has to know of the project."""

    blueprints: Mapping[str, Blueprint]
    parents: Callable[[str], Collection[str]]
    # The node that writes each table.
    owners: Mapping[Name, str]
    is_blind_append: Callable[[str], bool]
    is_fed_triggers: Callable[[str], bool]
    relation_of: Callable[[str], str]
    # Tables whose own stamps a `state:` term found to have moved.
    moved: Collection[str]
    is_sampled: bool
    # The added ancestors that the run's one-off vars reach. What it builds of them is only a sample.
    with_one_off_vars: Collection[str] = ()


def lacks_real_table(record: TableRecord, table: Description, order: BuildOrder) -> bool:
    """A sample is as good as no table, and one that this request has made is still its own to finish and test."""
    built = record.built
    is_own = built and built.request == order.request and not order.was_complete
    return table.kind == "missing" or bool(is_own or (record.is_sample and built and built.stamp == table.stamp))


class Bookkeeper:
    def __init__(
        self, subject: Subject, around: Surroundings, plan: Plan, inheritance: Inheritance, line: Line
    ) -> None:
        self._subject = subject
        self._blueprints = subject.blueprints
        self._around = around
        self._planned = {node.unique_id: node for node in plan.nodes}
        self._inheritance = inheritance
        self._line = line
        self._writers = {key_of(name): node for name, node in subject.owners.items()}
        self._inputs: dict[str, list[str]] = {}
        self._left: set[str] = set()
        # These are replaced whole, so a mark too many costs one build and can double no row.
        sure = (
            self._blueprints[node]
            for node in self._planned
            if kind_of(node) == "model" and self.knows(node) and self._must_build(node)
        )
        replaced = [node for node in sure if node.shape in ("table", "view") and not subject.is_sampled]
        self._lookahead = Lookahead(replaced, self._may_mark_ahead, line)

    def _must_build(self, unique_id: str) -> str | None:
        named = WHY_NAMED if self._planned[unique_id].is_named else None
        return {"none": WHY_NO_REUSE, "upstream": named, "all": None}[self._around.order.reuse]

    def _may_mark_ahead(self, node: Blueprint) -> bool:
        if not self._around.neighbours.have_finished_with(node.key):
            return False
        self._around.memory.fetch([node.key])
        built = self._around.memory.built(node)
        # A retry may reuse what its own request has built.
        return built is not None and built.request != self._around.circumstances.request

    def knows(self, unique_id: str) -> bool:
        return unique_id in self._blueprints

    def after_start_hooks(self) -> None:
        """They may have written any table. The sources take longest to stamp, so all are asked for at once."""
        stamps, nodes = self._around.examiner.stamps, filter(self.knows, self._planned)
        stamps.forget_all()
        declared = dict.fromkeys(name for node in nodes for name in self._blueprints[node].declared)
        stamps.ask_for((name, False) for name in declared if name not in self._subject.owners)
        self._lookahead.advance()

    def recall(self, unique_id: str) -> None:
        """Read again those of its records that an earlier ticket has written meanwhile."""
        node = self._blueprints[unique_id]
        self._around.memory.fetch(self._blueprints[each].key for each in (unique_id, *node.parents))

    def usual_seconds(self, nodes: Collection[str]) -> dict[str, float]:
        """By their last builds. A node with none is taken to be like the others."""
        memory = self._around.memory
        blueprints = [self._blueprints[node] for node in nodes if self.knows(node)]
        builds = {n.unique_id: memory.built(n) if n.is_test else memory.table(n.key).built for n in blueprints}
        known = {node: built.seconds for node, built in builds.items() if built and built.seconds}
        typical = statistics.median(known.values()) if known else 1
        return {node: known.get(node, typical if node in builds else 0) for node in nodes}

    def reason_to_leave(self, unique_id: str) -> str | None:
        """Why an added node is neither built nor checked."""
        node, planned, examiner = self._blueprints[unique_id], self._planned[unique_id], self._around.examiner
        why = None
        if planned.is_named:
            return None
        if node.is_test:
            why = "the table that it tests was left as it is" if self._left.intersection(node.parents) else None
        elif self._subject.is_sampled and node.shape != "routine" and examiner.own(node).kind != "missing":
            why = "it exists, and this run builds no real data"
        elif (planned.is_stop or unique_id in self._subject.with_one_off_vars) and not lacks_real_table(
            self._around.memory.table(node.key), examiner.own(node), self._around.order
        ):
            why = "it was missing when the run began, and has been built since"
        elif planned.is_behind_source and (own := examiner.own(node)).kind != "missing":
            table = self._around.memory.table(node.key)
            if not (table.is_dirty or (table.built and table.built.stamp == own.stamp)):
                why = "something else may load its table"
                advice = "Name the seed in the selection to load it."
                said = (
                    f"{label_of(node.table)} is a seed and a source, and the seed is not known to have written it last."
                )
                self._line.send(LogLine("WARNING", f"{said} It is left as it is. {advice}"))
        if why:
            self._left.add(unique_id)
        return why

    def holds_only_a_sample(self, unique_id: str) -> bool:
        node = self._blueprints[unique_id]
        table = self._around.memory.table(node.key)
        if self._subject.is_sampled or not table.is_sample or kind_of(unique_id) != "model":
            return False
        # If something else has written it since, its rows may be real.
        return bool(table.built and table.built.stamp == self._around.examiner.own(node).stamp)

    def has_build(self, unique_id: str) -> bool:
        self.recall(unique_id)
        return self._around.memory.built(self._blueprints[unique_id]) is not None

    def would_reuse(self, unique_id: str, rendering: Rendering) -> bool:
        return self.begin(unique_id, is_batched=False, is_refresh=rendering.is_refresh).would_reuse(rendering)

    def discard(self, unique_id: str) -> None:
        """Its table is about to be dropped."""
        node = self._blueprints[unique_id]
        self._around.memory.mark(node.key, TableRecord(is_dirty=True))
        self._around.examiner.stamps.forget([node.table])

    def _is_fed_triggers(self, unique_id: str) -> bool:
        """In a way that its own rendering will not show."""
        parents = self._planned[unique_id].parents
        return self._subject.is_fed_triggers(unique_id) or any(self._planned[each].reads_triggers for each in parents)

    def _is_reloaded(self, node: Blueprint) -> bool:
        """Since it was built, a step of this request has loaded other rows into a source above it."""
        circumstances, built = self._around.circumstances, self._around.memory.table(node.key).built
        if not circumstances.suspects:
            return False
        attempt = built.attempt if built and built.request == circumstances.request else 0
        above = filter(self.knows, reachable([node.unique_id], self._subject.parents))
        keys = (key_of(name) for each in above for name in self._blueprints[each].declared)
        return any(circumstances.suspects.get(loaded(key), 0) > attempt for key in keys)

    def begin(self, unique_id: str, is_batched: bool, is_refresh: bool) -> Visit:
        node, planned, around = self._blueprints[unique_id], self._planned[unique_id], self._around
        if not node.is_test:
            self._lookahead.advance(begun=unique_id)
        revisions = around.memory.parent_revisions(node, self._blueprints)
        # Under these flags an added node is built only if it is missing.
        is_unasked = not planned.is_named or around.memory.table(node.key).is_sample
        leaves_sample = self._subject.is_sampled and is_unasked and not node.is_test
        leaves_sample |= unique_id in self._subject.with_one_off_vars
        facts = node, around, self._must_build(unique_id), revisions, unique_id in self._subject.moved, leaves_sample
        if is_batched:
            owed = self._inheritance.batches.get(digest(self._subject.relation_of(unique_id)), [])
            return BatchVisit(*facts, inherited=owed, is_sampled=self._subject.is_sampled)
        if kind_of(unique_id) == "model" and not node.starts_afresh and self._subject.is_blind_append(unique_id):
            served = self._inheritance.appends.get(unique_id, {})
            return AppendVisit(
                *facts,
                inherited=served,
                reads_triggers=self._is_fed_triggers(unique_id),
                is_refresh=is_refresh,
                is_reloaded=self._is_reloaded(node),
            )
        return Visit(*facts)

    def end(self, visit: Visit, run: NodeRun) -> NodeResult:
        node, decision, earlier = visit.node, visit.decision, visit.earlier
        visit.end(replace(run, referenced=list(map(self._around.examiner.catalog.resolve, run.referenced))))
        read = visit.findings.present.inputs if visit.findings else map(key_of, node.declared)
        self._inputs[node.unique_id] = list(read)
        result: NodeResult = {"status": run.status}
        if is_failure(result):
            self._line.send(Suspects(self._sources_above(node.unique_id)))
            if node.shape == "test":
                self._end_build_after(node)
        if decision:
            result["why"] = decision.why
        if decision and decision.reuses and is_good(result):
            result["reused_from"] = earlier.run_id if earlier and earlier.run_id else "an earlier version's run"
            result["saved_seconds"] = earlier.seconds if earlier else 0
            result["saved_bytes"] = earlier.bytes_billed if earlier else 0
        elif decision and visit.findings and visit.findings.audit_candidates and decision.why == visit.present.impurity:
            result["audit_candidates"] = visit.findings.audit_candidates
        return result

    def _end_build_after(self, test: Blueprint) -> None:
        """The tables that a failed test has read may no longer lag behind their inputs, which someone may mend."""
        read = (self._blueprints[self._writers[key]] for key in self._inputs[test.unique_id] if key in self._writers)
        for table in (table for table in read if table.stands_for):
            self._around.memory.save_failure(test, table.key)

    def _sources_above(self, unique_id: str) -> list[str]:
        def above(node: str) -> list[str]:
            by_name = (self._writers.get(key) for key in self._inputs.get(node, ()))
            return [*self._subject.parents(node), *filter(None, by_name)]

        keys = {key for node in reachable([unique_id], above) for key in self._inputs.get(node, ())}
        return sorted(keys - self._writers.keys())
