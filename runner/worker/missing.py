"""When a table that a run would leave as it is counts as missing, and whether this job may then begin it."""

import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from runner.planning.one_off import refuse_to_begin, values_read
from runner.project.graph import Project
from runner.project.node import BEFORE, START, Hook, NodeSpec, Relation, key_of
from runner.project.plan import Plan, children_of, kind_of, reachable
from runner.protocol import BuildOrder
from runner.records import digest
from runner.sql.templates import may_write
from runner.warehouse.base import MISSING
from runner.worker.engine.base import Engine, Specs
from runner.worker.ledger import LedgerCache
from runner.worker.observe import Observer

_READS_A_VALUE = re.compile(r"var\s*\(")


@dataclass
class Missing:
    """A write since a table's last build may have mended it, or be only a hook's. The careful answer differs."""

    specs: Specs
    ledger: LedgerCache
    observer: Observer
    order: BuildOrder

    def is_no_stop(self, node: NodeSpec, apart_from: Container[str] = ()) -> bool:
        """It must be built before it is read, whatever has written it since."""
        return self._lacks_real_table(node, apart_from, trusts_later_writes=False)

    def has_nothing_to_lose(self, node: NodeSpec) -> bool:
        """One-off values may replace it."""
        return self._lacks_real_table(node, (), trusts_later_writes=True)

    def among(self, nodes: Iterable[str], test: Callable[[NodeSpec], bool]) -> set[str]:
        tables = [self.specs[node] for node in nodes if node in self.specs]
        self.ledger.fetch(node.key for node in tables)
        self.observer.stamps.ask_for(node.relation for node in tables)
        return {node.unique_id for node in tables if test(node)}

    def _lacks_real_table(self, node: NodeSpec, apart_from: Container[str], trusts_later_writes: bool) -> bool:
        """A view or a function needs the tables that it reads as it stands, whatever its new code would read."""
        specs, ledger, tables = self.specs, self.ledger, [node]
        if (kind := self.observer.own(node).kind) in ("view", "routine"):
            behind = self.observer.stamps.reach([Relation(node.table, kind == "routine")]).relations
            found = {each.name: table.kind for each, table in behind.items()}
            # A walk upstream could mend no other.
            above = reachable(node.parents, lambda each: specs[each].parents)
            tables += (specs[each] for each in above if specs[each].table in found)
            gone = {name for name, kind in found.items() if kind == "missing"} - {each.table for each in tables}
            ledger.fetch(map(key_of, gone))
            # What was never a node's may be a trained model, which cannot be looked up as a table.
            if any(name in specs.tables.values() or ledger.table(key_of(name)).built for name in gone):
                return True
        tables = [each for each in tables if each.unique_id not in apart_from]
        ledger.fetch(each.key for each in tables)
        return any(self._is_unfit(each, trusts_later_writes) for each in tables)

    @cached_property
    def _tests(self) -> set[str]:
        return set(map(digest, self.specs.tests))

    def _is_unfit(self, node: NodeSpec, trusts_later_writes: bool) -> bool:
        """A sample is as good as no table. A stand-in is for the runs that stop at it to finish."""
        record, table, order = self.ledger.table(node.key), self.observer.own(node), self.order
        built = record.built
        if built and trusts_later_writes and not record.is_dirty and built.stamp != table.stamp:
            built = None
        is_sample = record.is_still_sample(table.stamp, table.content) or (built and built.is_sampled)
        is_own = built and built.request == order.request and not order.was_complete
        is_unfit = built and (built.is_one_off or not self._tests.isdisjoint(record.tests_due))
        is_begun = record.is_dirty and not (built and table.kind == "table" and built.stamp == table.stamp)
        is_unfinished = record.is_stand_in and (is_begun or is_unfit or is_own)
        # A pre-hook or its Jinja has changed it, and the statement that was to fill it again did not follow.
        latest = record.appends and record.appends.latest
        is_unsent = record.is_dirty and not (latest and latest.state in ("committed", "landed"))
        is_changed = not built or built.stamp not in ("", table.stamp)
        is_half_built = is_changed and (record.is_cleared or (is_unsent and self.specs.may_clear_first(node.unique_id)))
        # A custom materialization may make something that cannot be looked up, such as an export.
        makes_no_table = node.is_custom and built and built.stamp == MISSING.stamp and not record.is_dirty
        return bool((table.kind == "missing" and not makes_no_table) or is_sample or is_unfinished or is_half_built)


class Boundary:
    """Where a plan ends, and what it builds beyond that in place of other jobs."""

    def __init__(self, plan: Plan, project: Project, missing: Missing) -> None:
        self._missing, self._specs = missing, missing.specs
        self._planned, self._stops = plan.parents, set(plan.stops)
        self.beyond = beyond_boundary(plan, project)
        self._children = children_of(self._planned if self.beyond else {})

    def lost_stop(self, reader: NodeSpec) -> NodeSpec | None:
        """The boundary was judged before the run had its turn."""
        stops = (self._specs[each] for each in reader.parents if each in self._stops)
        return next((each for each in stops if self._missing.is_no_stop(each, self._planned)), None)

    def tests_due(self, node: NodeSpec) -> list[str]:
        """A test that also reads one of this job's own tables is that table's, and may never get its turn."""
        if node.unique_id not in self.beyond:
            # Its own job's build does not make up for a test that a stand-in has yet to pass.
            return [each for each in self._missing.ledger.table(node.key).tests_due if each in self._planned_tests]
        tests = (self._specs[each] for each in self._children[node.unique_id] if kind_of(each) == "test")
        return [
            digest(test.unique_id)
            for test in tests
            if node.unique_id in test.parents
            if all(each in self.beyond or each not in self._planned for each in test.parents)
        ]

    @cached_property
    def _planned_tests(self) -> set[str]:
        return {digest(each) for each in self._planned if kind_of(each) == "test"}


def beyond_boundary(plan: Plan, project: Project) -> set[str]:
    """The missing stops, and what is planned only because they need it."""
    if not (stops := {node.unique_id for node in plan.nodes if node.is_stop}):
        return set()
    named, boundary = (
        [node.unique_id for node in plan.nodes if node.is_named],
        stops.union(plan.stops, plan.excluded_stops),
    )
    own = reachable(named, lambda node: () if node in boundary else project.nodes[node].parents)
    return stops | (plan.parents.keys() - own)


def check_beginnings(engine: Engine, plan: Plan, hooks: list[Hook], missing: Missing) -> None:
    """Another job's incremental model would keep the mark of the values that it was begun with."""
    specs, nodes, ledger, order = engine.specs, engine.project.nodes, missing.ledger, missing.order
    others = {
        node for node in beyond_boundary(plan, engine.project) if node in specs.tables and specs[node].accumulates
    }
    if not others or engine.project.is_sampled:
        return
    first = (specs.mentions.code_reached_by(hook.code) for hook in hooks if hook.phase in (START, BEFORE))
    set_up = " ".join(filter(may_write, first))

    def values_in(unique_id: str) -> set[str]:
        values = values_read(code := specs.code_behind(unique_id) + set_up, engine.var_names, order.own_variables)
        record = ledger.table(specs[unique_id].key)
        built, is_planned = record.built, unique_id in plan.parents
        if built and not built.is_one_off:
            # That may have been its own job, with a value that this one lacks.
            has_others = built.recipe.given != specs.recipe(unique_id, built.trace).given
        else:
            has_others = bool(built) and not is_planned
        if has_others or (record.is_dirty and not is_planned and _READS_A_VALUE.search(code)):
            return {"those of an earlier run"}
        return values if is_planned or built else set()

    reached = {}
    for node in missing.among(others, missing.is_no_stop):
        above = reachable([node], lambda each: nodes[each].parents) & specs.tables.keys()
        ledger.fetch(specs[each].key for each in above)
        reached[node] = set[str]().union(*map(values_in, above))
    refuse_to_begin({node: values for node, values in reached.items() if values})
