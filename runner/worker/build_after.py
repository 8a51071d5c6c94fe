"""When `build_after` may keep a table whose inputs have changed."""

from runner.project.node import NodeSpec, Repeat
from runner.project.plan import kind_of, reachable
from runner.project.trace import PER_RUN, Use
from runner.reuse.currency import Observation
from runner.worker.draining import Draining
from runner.worker.lineage import Lineage
from runner.worker.set_up import SetUp


def may_lag(node: NodeSpec, seen: Observation, lineage: Lineage, set_up: SetUp, draining: Draining) -> bool:
    """Only new rows may be waited for, and only if they are neither lost nor added twice meanwhile."""
    specs, project, built = lineage.specs, lineage.project, lineage.ledger.last_build(node)
    below = lineage.below(node.unique_id)
    appends = (each.unique_id for each in lineage.plan.nodes if each.appends and each.unique_id in below)
    # These may never look again at the rows that one of their runs has passed.
    keepers = {each for each in below if each in specs.tables and specs[each].accumulates}
    is_keeper = node.accumulates and kind_of(node.unique_id) == "model" and not project.nodes[node.unique_id].is_batched
    # It may take only the last day's or hour's rows. A clock that only fills a column chooses none.
    goes_by_clock = not seen.audit_candidates and seen.day and (seen.impurity or not built or built.day != seen.day)
    return not (
        ((keepers or is_keeper) and (goes_by_clock or _has_clock_above(node, lineage)))
        or (keepers and not keepers.isdisjoint(_moving_without(node, lineage)))
        or any(project.repeat_of(each) is Repeat.UNSAFE for each in appends)
        or set_up.has_written(lineage.above(node).tables.union(seen.inputs))
        or draining.takes_rows_for_loaded(node.unique_id)
    )


def _moving_without(kept: NodeSpec, lineage: Lineage) -> list[str]:
    """The tables below it that can change while it stands still: by another input, the clock or a var."""
    specs, below, still, moving = lineage.specs, lineage.below(kept.unique_id), {kept.key}, []
    for node in (specs[each] for each in lineage.parents if each in below and each in specs.tables):
        built = lineage.ledger.last_build(node)
        keys = built.trace.compiling if built and built.trace else PER_RUN
        has_values = Use.VAR.among(keys) or Use.VARIABLE.among(keys) or keys & PER_RUN
        is_timed = node.is_opaque or lineage.project.nodes[node.unique_id].is_batched
        if built and not (has_values or is_timed or built.day) and still.issuperset(built.inputs):
            still.add(node.key)
        else:
            moving.append(node.unique_id)
    return moving


def _has_clock_above(kept: NodeSpec, lineage: Lineage) -> bool:
    """In a planned table, which may then hold only the rows of a day."""
    above = reachable(lineage.parents[kept.unique_id], lineage.parents.__getitem__)
    tables = (lineage.specs[each] for each in above if each in lineage.specs.tables)
    builds = (lineage.ledger.last_build(node) for node in tables if not node.accumulates)
    return any(built and built.day for built in builds)
