"""When a table that a run would leave as it is counts as missing, and whether this job may then begin it."""

import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from runner.planning.one_off import refuse_to_add, refuse_to_begin, values_read
from runner.project.graph import Project
from runner.project.names import TRIGGERS_VARIABLE
from runner.project.node import BEFORE, START, Hook, NodeSpec, Relation, key_of
from runner.project.plan import Plan, children_of, display_name, kind_of, reachable
from runner.protocol import BuildOrder, WantGiven
from runner.records import Given, digest
from runner.sql.templates import may_write
from runner.warehouse.base import MISSING
from runner.worker.engine.base import Engine, Specs
from runner.worker.ledger import LedgerCache
from runner.worker.observe import Observer

_READS_A_VALUE = re.compile(r"var\s*\(")


@dataclass
class Missing:
    """A table that is untested, or has been written since its last build, is neither safe to read nor to replace."""

    specs: Specs
    ledger: LedgerCache
    observer: Observer
    order: BuildOrder

    def is_no_stop(self, node: NodeSpec, apart_from: Container[str] = ()) -> bool:
        """It must be built before it is read, whatever has written it since."""
        return self._lacks_real_table(node, apart_from, is_to_be_read=True)

    def has_nothing_to_lose(self, node: NodeSpec) -> bool:
        """One-off values may replace it."""
        return self._lacks_real_table(node, (), is_to_be_read=False)

    def holds_no_rows(self, node: NodeSpec) -> bool:
        return self.observer.own(node).kind in ("view", "routine")

    def among(self, nodes: Iterable[str], test: Callable[[NodeSpec], bool]) -> set[str]:
        tables = [self.specs[node] for node in nodes if node in self.specs]
        self.ledger.fetch(node.key for node in tables)
        self.observer.stamps.ask_for(node.relation for node in tables)
        return {node.unique_id for node in tables if test(node)}

    def _lacks_real_table(self, node: NodeSpec, apart_from: Container[str], is_to_be_read: bool) -> bool:
        """A view or a function needs the tables that it reads as it stands, whatever its new code would read."""
        specs, ledger, tables = self.specs, self.ledger, [node]
        if self.holds_no_rows(node):
            is_routine = self.observer.own(node).kind == "routine"
            behind = self.observer.stamps.reach([Relation(node.table, is_routine)]).relations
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
        return any(self._is_unfit(each, is_to_be_read) for each in tables)

    def _is_unfit(self, node: NodeSpec, is_to_be_read: bool) -> bool:
        """A sample is as good as no table. A stand-in is for the runs that stop at it to finish."""
        record, table, order = self.ledger.table(node.key), self.observer.own(node), self.order
        built = record.built
        if built and not (is_to_be_read or record.is_dirty) and built.stamp != table.stamp:
            built = None
        is_sample = record.is_still_sample(table.stamp, table.content) or (built and built.is_sampled)
        is_own = built and built.request == order.request and not order.was_complete
        is_unfit = built and (built.is_one_off or (record.tests_due and is_to_be_read))
        is_begun = record.is_dirty and not (built and table.kind == "table" and built.stamp == table.stamp)
        is_unfinished = record.is_stand_in and (is_begun or is_unfit or is_own)
        # A pre-hook or its Jinja has changed it, and the statement that was to fill it again did not follow.
        latest = record.appends and record.appends.latest
        is_unsent = record.is_dirty and not (latest and latest.state in ("committed", "landed"))
        is_changed = not built or built.stamp != table.stamp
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
        self._own = self._planned.keys() - self.beyond

    def lost_stop(self, reader: NodeSpec) -> NodeSpec | None:
        """The boundary was judged before the run had its turn."""
        stops = (self._specs[each] for each in reader.parents if each in self._stops)
        return next((each for each in stops if self._missing.is_no_stop(each, self._planned)), None)

    def tests_due(self, node: NodeSpec) -> list[str]:
        """A test that also reads one of this job's own tables is that table's, and may never get its turn."""
        due, is_stand_in = self._missing.ledger.table(node.key).tests_due, node.unique_id in self.beyond
        if not (due or is_stand_in):
            return []
        specs, tests = self._specs, self._tests_by_parent[node.unique_id]
        if is_stand_in:
            return [
                digest(each) for each in tests if each in self._planned and self._own.isdisjoint(specs[each].parents)
            ]
        # Its own job's build makes up for no test, not even one that has got another id with an edit.
        is_edited = not set(due).issubset(map(digest, tests))
        own = (each for each in tests if is_edited and len(specs[each].parents) == 1)
        return sorted({*map(digest, own), *(each for each in map(digest, tests) if each in due)})

    @cached_property
    def _tests_by_parent(self) -> dict[str, list[str]]:
        return children_of({each: self._specs[each].parents for each in self._specs.tests if kind_of(each) == "test"})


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


def check_beginnings(
    engine: Engine, plan: Plan, hooks: list[Hook], missing: Missing, reads_itself: Callable[[str], bool]
) -> None:
    """Another job's incremental model would keep the mark of the values and the rows that it was begun with."""
    specs, nodes, ledger, order = engine.specs, engine.project.nodes, missing.ledger, missing.order
    beyond = set() if engine.project.is_sampled else beyond_boundary(plan, engine.project) & specs.tables.keys()
    beyond = {node for node in beyond if not (specs[node].is_custom and missing.holds_no_rows(specs[node]))}
    others = [node for node in beyond if specs[node].accumulates or reads_itself(node)]
    own = Given([name for name in engine.var_names if name not in order.override.vars], list(order.own_variables))
    # Every job leaves its names in the store, for the day when another has to begin one of its tables.
    given = ledger.line.ask(WantGiven(own)) if others or own != Given() else own
    if not others:
        return
    added = (node.unique_id for node in plan.nodes if not node.is_stop and node.unique_id in others)
    refuse_to_add(missing.among(filter(reads_itself, added), lambda node: not missing.is_no_stop(node)))
    first = (specs.mentions.code_reached_by(hook.code) for hook in hooks if hook.phase in (START, BEFORE))
    set_up, planned = " ".join(filter(may_write, first)), plan.parents

    def values_in(unique_id: str) -> set[str]:
        code, record = specs.code_behind(unique_id) + set_up, ledger.table(specs[unique_id].key)
        values = values_read(code, {*engine.var_names, *given.vars}, [*given.variables, TRIGGERS_VARIABLE])
        if unique_id in planned:
            return values
        if (record.built and record.built.is_one_off) or (record.is_dirty and _READS_A_VALUE.search(code)):
            return {"those of an earlier run"}
        return values if record.built else set()

    def may_lag(unique_id: str) -> bool:
        """A view is as new as what it reads, and a seed as its file."""
        node = specs[unique_id]
        if unique_id in planned or not (missing.holds_no_rows(node) or kind_of(unique_id) == "seed"):
            return unique_id not in planned
        built = ledger.table(node.key).built
        return bool(built and built.trace and not built.recipe.has_code_of(specs.recipe(unique_id, built.trace)))

    reached, behind = {}, {}
    for node in others:
        above = reachable([node], lambda each: nodes[each].parents) & specs.tables.keys()
        ledger.fetch(specs[each].key for each in above)
        reached[node] = set[str]().union(*map(values_in, above))
        behind[node] = set(map(display_name, filter(may_lag, above)))
    refuse_to_begin(reached, "goes by values that jobs are given ({})")
    refuse_to_begin(behind, "reads {}, which this run leaves as it is, and which may lag")
