"""What lies above and below a planned node, as its rule needs to know."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from runner.project.graph import Project
from runner.project.node import NodeSpec, key_of
from runner.project.plan import Plan, children_of, display_name, reachable
from runner.reuse.receipts import Above
from runner.sql import Name
from runner.worker.engine.base import Specs
from runner.worker.ledger import LedgerCache
from runner.worker.run_values import RunValues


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
