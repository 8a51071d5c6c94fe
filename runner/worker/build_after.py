"""When `build_after` may keep a table whose inputs have changed."""

from collections.abc import Collection

from runner.project.node import NodeSpec, Relation
from runner.project.plan import kind_of, reachable
from runner.project.trace import PER_RUN, Use
from runner.records import digest
from runner.reuse.currency import Observation
from runner.sql import Name
from runner.warehouse.stamps import StampCache
from runner.worker.draining import Draining
from runner.worker.lineage import Lineage
from runner.worker.set_up import SetUp

_ASKS = Use.MACRO.key("statement")


def may_lag(
    node: NodeSpec, seen: Observation, lineage: Lineage, set_up: SetUp, draining: Draining, stamps: StampCache
) -> bool:
    """Only new rows may be waited for, and only if a later build is sure to find them."""
    specs, planned = lineage.specs, lineage.below(node.unique_id)
    # Another job may read what this one makes of it.
    below = _readers(node.unique_id, lineage, draining)

    def has_new_code(unique_id: str) -> bool:
        """It may need a column that the source has gained since."""
        built = lineage.ledger.last_build(specs[unique_id])
        return not (built and built.recipe.has_code_of(specs.recipe(unique_id, built.trace)))

    def behind(names: set[Name]) -> set[Name]:
        return {relation.name for relation in stamps.reach(map(Relation, names)).relations}

    return not (
        # These may never look again at the rows that one of their runs has passed.
        any(specs[each].accumulates for each in below)
        or any(map(has_new_code, below & planned))
        or draining.hands_on(below, {node.table, *map(specs.tables.__getitem__, below)}, behind)
        or (node.accumulates and not _sees_all_rows_later(node, seen, lineage, draining))
        or set_up.has_written(lineage.above(node).tables.union(seen.inputs))
        or draining.takes_rows_for_loaded(node.unique_id)
    )


def revisions_above(node: NodeSpec, lineage: Lineage, draining: Draining) -> str:
    """It changes with the code or values of any table above, and when one fails a test or is mended."""
    specs, ledger = lineage.specs, lineage.ledger
    above = reachable(draining.parents[node.unique_id], draining.parents.__getitem__) & specs.tables.keys()
    tables = [specs[each] for each in sorted(above - {node.unique_id})]
    ledger.fetch(each.key for each in tables)
    return digest([ledger.parent_revisions(tables), [ledger.has_failed(each.key) for each in tables]])[:16]


def _readers(unique_id: str, lineage: Lineage, draining: Draining) -> set[str]:
    """All tables below it, also those that read one by its name."""
    specs, ledger = lineage.specs, lineage.ledger
    found, new = set[str](), {unique_id}
    while new:
        new = (reachable(new, draining.children.__getitem__) & specs.tables.keys()) - found
        found |= new
        keys = {specs[each].key for each in new}
        naming = [specs[n] for n in {n for each in new for n in specs.naming(specs.tables[each])} - found]
        ledger.fetch(each.key for each in naming)
        # A word may be a column's, as a last build shows.
        new = {n.unique_id for n in naming if not (built := ledger.last_build(n)) or keys & built.inputs.keys()}
    return found - {unique_id}


def _sees_all_rows_later(node: NodeSpec, seen: Observation, lineage: Lineage, draining: Draining) -> bool:
    """Neither it nor a table above it can pick the rows of one day or one batch. A clock that fills a column cannot."""
    specs, nodes = lineage.specs, lineage.project.nodes
    above = reachable(nodes[node.unique_id].parents, lambda each: nodes[each].parents) & specs.tables.keys()
    tables = [specs[each] for each in above if not specs[each].accumulates or draining.is_emptied(each)]
    lineage.ledger.fetch(each.key for each in tables)
    builds = [lineage.ledger.last_build(each) for each in tables]
    if seen.reads_date or (seen.day and not seen.audit_candidates) or any(each and each.day for each in builds):
        return False
    # A snapshot that lags is meant to miss what comes and goes meanwhile.
    return kind_of(node.unique_id) == "snapshot" or (
        not (nodes[node.unique_id].is_batched or node.is_opaque or seen.ranks_input or _may_pick_rows(seen.used))
        and all(
            each and each.trace and not (each.ranks_input or _may_pick_rows(each.trace.compiling)) for each in builds
        )
    )


def _may_pick_rows(used: Collection[str]) -> bool:
    return bool(Use.VAR.among(used) or Use.VARIABLE.among(used) or _ASKS in used or PER_RUN.intersection(used))
