"""The log records of a plan, of a finished node and of a success."""

from collections import Counter

from runner.logs import Log
from runner.phrases import at_most, count, dollars, size
from runner.project.plan import NodeResult, Plan, display_name, is_failure, is_inlined, is_test
from runner.reporting.status import RunSummary

_OF_REUSE = ("status", "why", "reused_from", "saved_seconds", "saved_bytes")


def plan_headline(plan: Plan) -> str:
    tally = Counter("test" if is_test(node.unique_id) else node.reason for node in plan.nodes)
    parts = f"{tally['selected']} selected, {tally['upstream']} upstream, {count(tally['test'], 'test')}"
    return f"Plan: {count(len(plan.nodes), 'node')} ({parts})."


def log_plan(log: Log, plan: Plan) -> None:
    for warning in plan.warnings:
        log.warning("selection", warning)
    log.info(
        "plan",
        plan_headline(plan),
        to_build=len(plan.nodes),
        nodes=[{"unique_id": node.unique_id, "reason": node.reason} for node in plan.nodes],
        full_refresh=[node.unique_id for node in plan.nodes if node.full_refresh],
        left_out=plan.left_out,
    )


def log_node(log: Log, node: str, result: NodeResult) -> None:
    if "reused_from" in result:
        facts = {key: value for key, value in result.items() if key in _OF_REUSE}
        log.info("node_reused", f"{display_name(node)}: reused, since {result['why']}", node=node, **facts)
        return
    severity = "ERROR" if is_failure(result) else "WARNING" if result["status"] == "warn" else "INFO"
    fields = {key: value for key, value in result.items() if key not in ("message", "compiled_sql", "started_at")}
    message = f"{display_name(node)}: {'inlined' if is_inlined(result) else result['status']}"
    if severity != "INFO":
        fields["detail"] = result.get("message", result["status"])
        message += f" in {result.get('file', 'no file')}: {fields['detail']}"
    log.emit(severity, "node_finished", message, node=node, **fields)


def success_message(summary: RunSummary, triggers: int) -> str:
    untouched, warnings = summary.counts.get("no-op", 0), summary.counts.get("warn")
    built = sum(summary.counts.values()) - summary.reused - untouched - summary.sources_checked - summary.steps_warned
    is_empty = not (summary.counts or summary.steps)
    clauses = ["Nothing had changed, so built nothing" if is_empty else f"Built {count(built, 'node')}"]
    clauses += [f"reused {summary.reused:,}"] if summary.reused else []
    clauses += [f"left {untouched:,} alone"] if untouched else []
    clauses += [f"ran {count(summary.steps, 'step')}"] if summary.steps else []
    clauses += [f"checked {count(summary.sources_checked, 'source')}"] if summary.sources_checked else []
    clauses += [f"with {count(warnings, 'warning')}"] if warnings else []
    sentences = [", ".join(clauses)]
    if billed := summary.bytes_billed:
        sentences.append(f"Billed {at_most(summary.bytes_billed_is_bound)}{size(billed)} (about {dollars(billed)})")
    if summary.savings:
        sentences.append(f"Reuse saved {summary.savings}")
    if triggers:
        sentences.append(f"Consumed {count(triggers, 'trigger')}")
    return f"{'. '.join(sentences)}."
