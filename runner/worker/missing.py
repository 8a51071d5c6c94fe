"""When a table that a run would leave as it is counts as missing, and so has to be built."""

from runner.project.node import NodeSpec
from runner.project.plan import reachable
from runner.protocol import BuildOrder
from runner.warehouse.base import MISSING, Description
from runner.worker.engine.base import Specs
from runner.worker.ledger import LedgerCache
from runner.worker.observe import Observer


def lacks_real_table(node: NodeSpec, specs: Specs, ledger: LedgerCache, observer: Observer, order: BuildOrder) -> bool:
    """A view needs the tables that it reads as it stands, whatever its new code would read."""
    tables = [node]
    if observer.own(node).kind == "view":
        behind = observer.stamps.reach([node.relation]).relations
        found = {each.name: table.kind for each, table in behind.items() if not each.is_routine}
        # A walk upstream could mend no other.
        above = reachable(node.parents, lambda each: specs[each].parents)
        tables += (specs[each] for each in above if specs[each].table in found)
        gone = {name for name, kind in found.items() if kind == "missing"}
        if gone.difference(specs.sources.values(), (each.table for each in tables)):
            return True
    ledger.fetch(each.key for each in tables)
    return any(_is_unfit(each, ledger, observer.own(each), order) for each in tables)


def _is_unfit(node: NodeSpec, ledger: LedgerCache, table: Description, order: BuildOrder) -> bool:
    """A sample is as good as no table. One that this request made, or a job that stops at it, is theirs to finish."""
    record = ledger.table(node.key)
    built = record.built if record.built and (record.is_dirty or record.built.stamp == table.stamp) else None
    is_sample = record.is_still_sample(table.stamp) or (built and built.is_sampled)
    is_own = built and built.request == order.request and not order.was_complete
    is_unfit = built and (built.is_one_off or ledger.has_failed(node.key) or ledger.is_untested(node.key))
    is_unfinished = record.is_stand_in and (record.is_dirty or is_unfit or is_own)
    # A pre-hook has changed it, and the statement that was to fill it again did not follow.
    latest = record.appends and record.appends.latest
    is_unsent = node.may_clear_first and record.is_dirty and not (latest and latest.state in ("committed", "landed"))
    is_half_built = is_unsent and (not record.built or record.built.stamp not in ("", table.stamp))
    # A custom materialization may make something that cannot be looked up, such as an export.
    makes_no_table = node.is_custom and built and built.stamp == MISSING.stamp and not record.is_dirty
    return bool((table.kind == "missing" and not makes_no_table) or is_sample or is_unfinished or is_half_built)
