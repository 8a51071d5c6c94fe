"""A node's whole life in a build."""

from runner.project.node import Compiled
from runner.project.plan import GOOD_STATUSES, NodeResult
from runner.reuse.currency import Decision
from runner.worker.bookkeeper import Bookkeeper, Visit
from runner.worker.engine.base import Task


def run_node(keeper: Bookkeeper, task: Task) -> NodeResult:
    """The earlier runs that write its tables are done with them, and its claims end when it returns."""
    ledger, node = keeper.ledger, keeper.recall(task.unique_id)
    if reason := keeper.reason_to_leave(node):
        task.leave(str(reason))
        return {"status": "no-op", "why": str(reason)}
    if reason := keeper.reason_to_fail(node):
        task.fail(str(reason))
        return {"status": "error"}
    if keeper.must_start_afresh(node):
        task.start_afresh()
    rule = keeper.rule_for(node, task)
    visit = Visit(rule)

    # dbt compiles and executes a node in one call. This comes between the two.
    def choose(compiled: Compiled) -> Decision:
        visit.seen = keeper.observe(rule, compiled)
        decision = keeper.decide(rule, visit.seen, compiled)
        if decision.executes:
            keeper.turns.await_readers(node.unique_id)
        if decision.mark:
            ledger.save(node.key, decision.mark, is_awaited=True)
        visit.decision = decision
        return decision

    execution = task.run(choose, rule.unserved_triggers(), rule)
    if execution.status in GOOD_STATUSES and (reason := keeper.reason_to_distrust(node)):
        execution = task.disown(execution, str(reason))
    keeper.record(visit, execution)
    return visit.explain(execution)
