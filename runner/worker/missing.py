"""When a table that a run would leave as it is counts as missing, and whether this job may then begin it."""

import re
from collections.abc import Callable, Container

from runner.planning.one_off import refuse_to_begin, values_read
from runner.project.graph import Project
from runner.project.node import BEFORE, START, Hook, NodeSpec, Relation, key_of
from runner.project.plan import Plan, reachable
from runner.protocol import BuildOrder
from runner.records import digest
from runner.sql.templates import may_write
from runner.warehouse.base import MISSING, Description
from runner.worker.engine.base import Engine, Specs
from runner.worker.ledger import LedgerCache
from runner.worker.observe import Observer

_READS_A_VALUE = re.compile(r"var\s*\(")


def lacks_real_table(
    node: NodeSpec,
    specs: Specs,
    ledger: LedgerCache,
    observer: Observer,
    order: BuildOrder,
    apart_from: Container[str] = (),
    *,
    is_stop: bool,
) -> bool:
    """A view or a function needs the tables that it reads as it stands, whatever its new code would read.

    A write since its last build may have mended a table, or be only a hook's. So a stop is built all the same, and
    no one-off value may replace it.
    """
    tables = [node]
    if (kind := observer.own(node).kind) in ("view", "routine"):
        behind = observer.stamps.reach([Relation(node.table, kind == "routine")]).relations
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
    return any(_is_unfit(each, specs, ledger, observer.own(each), order, is_stop) for each in tables)


def _is_unfit(
    node: NodeSpec, specs: Specs, ledger: LedgerCache, table: Description, order: BuildOrder, is_stop: bool
) -> bool:
    """A sample is as good as no table. One that this request made, or a job that stops at it, is theirs to finish."""
    record = ledger.table(node.key)
    built = record.built if record.built and (is_stop or record.is_dirty or record.built.stamp == table.stamp) else None
    is_sample = record.is_still_sample(table.stamp) or (built and built.is_sampled)
    is_own = built and built.request == order.request and not order.was_complete
    is_untested = record.tests_due and not set(record.tests_due).isdisjoint(map(digest, specs.tests))
    is_unfit = built and (built.is_one_off or is_untested)
    is_begun = record.is_dirty and not (built and table.kind == "table" and built.stamp == table.stamp)
    is_unfinished = record.is_stand_in and (is_begun or is_unfit or is_own)
    # A pre-hook has changed it, and the statement that was to fill it again did not follow.
    latest = record.appends and record.appends.latest
    is_unsent = record.is_dirty and not (latest and latest.state in ("committed", "landed"))
    is_changed = not built or built.stamp not in ("", table.stamp)
    is_half_built = is_unsent and is_changed and specs.may_clear_first(node.unique_id)
    # A custom materialization may make something that cannot be looked up, such as an export.
    makes_no_table = node.is_custom and built and built.stamp == MISSING.stamp and not record.is_dirty
    return bool((table.kind == "missing" and not makes_no_table) or is_sample or is_unfinished or is_half_built)


def beyond_boundary(plan: Plan, project: Project) -> set[str]:
    """The missing stops, and what is planned only because they need it."""
    if not (stops := {node.unique_id for node in plan.nodes if node.is_stop}):
        return set()
    named, boundary = [node.unique_id for node in plan.nodes if node.is_named], stops.union(plan.stops)
    own = reachable(named, lambda node: () if node in boundary else project.nodes[node].parents)
    return stops | (plan.parents.keys() - own)


def check_beginnings(
    engine: Engine,
    plan: Plan,
    order: BuildOrder,
    hooks: list[Hook],
    ledger: LedgerCache,
    missing_among: Callable[[set[str]], set[str]],
) -> None:
    """Another job's incremental model would keep the mark of the values that it was begun with."""
    specs, nodes = engine.specs, engine.project.nodes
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
    for node in missing_among(others):
        above = reachable([node], lambda each: nodes[each].parents) & specs.tables.keys()
        ledger.fetch(specs[each].key for each in above)
        reached[node] = set[str]().union(*map(values_in, above))
    refuse_to_begin({node: values for node, values in reached.items() if values})
