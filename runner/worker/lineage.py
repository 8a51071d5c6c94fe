"""What lies above and below a planned node, as its rule needs to know."""

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from runner.project.graph import Project
from runner.project.node import NodeSpec, key_of
from runner.project.plan import Plan, children_of, display_name, is_around_build, reachable
from runner.reuse.receipts import Above
from runner.sql import Name, effects
from runner.sql.templates import compares_with
from runner.worker.engine.base import Engine, Scene, Specs
from runner.worker.ledger import LedgerCache

_NAMES = re.compile(r"\b(invocation_id|run_started_at)\b")
_VALUE = re.compile(r"[\w:.+-]+")


class RunValues:
    """Which nodes pass the id or the time of a run to one another, so that a retry must not mix two attempts."""

    def __init__(self, engine: Engine, audit_columns: Collection[str]) -> None:
        self._engine = engine
        self._audit_columns = tuple(audit_columns)
        self._holding = functools.cache(self._statements_holding)

    def reader_of(self, unique_id: str, among: Collection[str], to_choose_rows: bool) -> str | None:
        """A hook or one of these that reads such a value outside its audit columns, if the given node holds one."""
        if not self._holding(unique_id, ()):
            return None
        # Many hooks log the run's id, and do no more with it.
        readers = (
            node for node in (*sorted(among), *self._engine.project.hooks) if self._holding(node, self._audit_columns)
        )
        for node in readers:
            if not (to_choose_rows or is_around_build(node)) or any(self._holding(node, self._audit_columns)):
                return display_name(node)
        return None

    def _statements_holding(self, unique_id: str, audit_columns: Collection[str]) -> list[bool]:
        """For each, whether it compares with the value: what comes out otherwise when rendered as for another run."""
        engine, nodes, found = self._engine, self._engine.project.nodes, []
        dialect = engine.warehouse.dialect
        if not _NAMES.search(engine.specs.code_behind(unique_id)):
            return []
        for node in reachable([unique_id], lambda each: (n for n in nodes[each].parents if nodes[n].is_ephemeral)):
            own, other = (
                engine.rehearse(node, engine.templates(node).all or [""], Scene(is_another_run=is_other))
                for is_other in (False, True)
            )
            values = set(_VALUE.findall(" ".join(own.statements))) - set(_VALUE.findall(" ".join(other.statements)))
            holding = (sql for sql in own.statements if effects(sql, dialect, audit_columns, values).holds_run_value)
            found += [compares_with(sql, values) for sql in holding]
            # With no answers from the warehouse, it may not have come to the place.
            found += [] if own.is_exact else [False]
        return found


@dataclass
class Lineage:
    plan: Plan
    project: Project
    specs: Specs
    ledger: LedgerCache
    run_values: RunValues
    request: str

    def __post_init__(self) -> None:
        self._parents = self.plan.parents
        self.children = children_of(self._parents)

    def above(self, node: NodeSpec) -> Above:
        lineage = reachable([node.unique_id], lambda each: self.project.nodes[each].parents)
        above = [self.specs[each] for each in lineage if each in self.specs]
        planned = (each for each in above if each.unique_id in self._parents)
        builds = {each.unique_id: built for each in planned if (built := self.ledger.last_build(each))}
        read = (built.inputs for each, built in builds.items() if each != node.unique_id)
        tables = {key_of(name) for each in above for name in each.declared}.union(*read)
        keys = set().union(*(self.specs.untraced_variables(each.unique_id) for each in above))
        return Above(tables, keys.union(*(built.trace.keys for built in builds.values() if built.trace)))

    def inputs_of(self, node: NodeSpec) -> set[str]:
        """The keys of the tables above it, and of those that its own last build read."""
        built = self.ledger.last_build(node)
        return self.above(node).tables.union(built.inputs if built else ())

    def below(self, unique_id: str) -> set[str]:
        return reachable(self.children[unique_id], self.children.__getitem__)

    def _still_to_run(self, nodes: Iterable[str]) -> list[str]:
        builds = {node: self.ledger.built(self.specs[node]) for node in nodes if node in self.specs}
        return [node for node, built in builds.items() if not (built and built.request == self.request)]

    def reader_of_run_value(self, unique_id: str, to_choose_rows: bool) -> str | None:
        below = self.below(unique_id)
        # A node below may join it with another that holds this attempt's value.
        feeding = below if to_choose_rows else reachable(below, lambda node: self._parents[node]) - {unique_id}
        to_run = self._still_to_run(feeding)
        if (reader := self.run_values.reader_of(unique_id, to_run, to_choose_rows)) or to_choose_rows:
            return reader
        # A finished table that picks rows by the value may need another build, when this node has already been kept.
        finished = [node for node in below if node in self.specs and self.specs[node].shape in ("table", "view")]
        return self.run_values.reader_of(unique_id, finished, True)

    def reader_by_name(self, unique_id: str, tables: Collection[Name]) -> str | None:
        to_run = self._still_to_run(sorted(self.below(unique_id)))
        return next((display_name(node) for node in to_run if self.specs.may_read(node, tables)), None)
