"""What a pull request's check builds: what differs from production, and all that follows from it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from runner.project.graph import Node
from runner.project.node import NodeSpec
from runner.project.plan import children_of, is_test, kind_of, reachable
from runner.records import Built, Record, digest
from runner.worker.engine.base import Specs

NEW, CHANGED, DOWNSTREAM, LACKING, UNIT_TESTED = "new", "changed", "downstream", "not in production", "unit test"


@dataclass(frozen=True)
class Changes:
    # For each node that builds a table: why.
    reasons: dict[str, str]
    tests: set[str]
    exposures: list[str]
    # For each node that would have been built: why it cannot be.
    unchecked: dict[str, str]


def production_build(node: NodeSpec, records: Mapping[str, Record]) -> Built | None:
    """A table that production is rebuilding just now still counts by its last build."""
    record = records[node.key]
    return record.tests.get(digest(node.unique_id)) if node.is_test else record.table.built


def find_changes(
    nodes: Mapping[str, Node],
    specs: Specs,
    records: Mapping[str, Record],
    scope: Collection[str],
    missing_among: Callable[[set[str]], set[str]],
) -> Changes:
    def is_python(node: str) -> bool:
        return nodes[node].is_python

    def difference(node: NodeSpec) -> str | None:
        if (built := production_build(node, records)) is None:
            return NEW
        # What a job's own vars and variables were is no change of the pull request's.
        return None if specs.recipe(node.unique_id, built.trace).has_code_of(built.recipe) else CHANGED

    differing = {node: why for node in scope if node in specs and (why := difference(specs[node]))}
    children = children_of({unique_id: node.parents for unique_id, node in nodes.items()})
    reached = reachable(differing, lambda node: () if is_python(node) else children[node])
    wanted = {node for node in reached if node in scope and node in specs}
    tests = set(filter(is_test, wanted))
    reasons = {node: differing.get(node, DOWNSTREAM) for node in wanted - tests if not is_python(node)}
    # dbt runs a unit test in its model's dataset.
    tested = {parent for test in tests if kind_of(test) == "unit_test" for parent in nodes[test].parents[:1]}
    reasons = dict.fromkeys((node for node in tested if node in specs), UNIT_TESTED) | reasons

    readers, unbuildable = {*reasons, *tests}, set()
    while readers:
        missing = missing_among({parent for node in readers for parent in specs[node].parents} - reasons.keys())
        unbuildable |= set(filter(is_python, missing))
        readers = missing - unbuildable
        reasons |= dict.fromkeys(readers, LACKING)
    starved = reachable(unbuildable, children.__getitem__)
    unchecked = dict.fromkeys(starved & reasons.keys(), "it needs a new Python model")
    unchecked |= dict.fromkeys(filter(is_python, wanted), "a Python model")
    affected = reachable([node for node in differing if not is_test(node)], children.__getitem__)
    exposures = sorted(node for node in affected if kind_of(node) == "exposure")
    return Changes(
        {node: why for node, why in reasons.items() if node not in starved}, tests - starved, exposures, unchecked
    )
