"""`dbt-runner plan`."""

import json

import click
import msgspec

from runner import settings
from runner.cli.console import Console
from runner.cli.inspection import Inspection
from runner.phrases import some
from runner.project import fingerprint
from runner.project.plan import Plan, PlannedNode, children_of, display_name, is_test, kind_of
from runner.reporting.node_log import plan_headline
from runner.store.documents import FORMAT

_PRIVATE = ("sources", "command")


def plan(console: Console, as_json: bool) -> None:
    checked, mask = settings.load_for_plan(console.raw, console.execution), console.mask
    code = fingerprint.scan(checked.project_dir, checked.profiles_dir)
    planned = Inspection("plan", checked, console).run().plan
    assert planned
    for warning in planned.warnings:
        console.log.warning("selection", warning)
    if not as_json:
        console.say(describe(mask(planned)))
        return
    # Airflow names its tasks after the ids, and starts the job with the selection, so neither can be masked.
    public = {"format": FORMAT, "fingerprint": code.fingerprint, **msgspec.to_builtins(planned)}
    public["selection"] = {key: value for key, value in vars(checked.selection).items() if key not in _PRIVATE}
    public["warnings"] = mask(planned.warnings)
    click.echo(json.dumps(public, indent=1))


def describe(plan: Plan) -> str:
    children = children_of(plan.parents)

    def why(node: PlannedNode) -> str:
        if node.reason == "test":
            return f"tests {some([display_name(parent) for parent in node.parents], 3) or 'its input'}"
        if node.reason == "selected":
            return "selected, FULL REFRESH" if node.full_refresh else "selected"
        users = [child for child in children[node.unique_id] if not is_test(child)] or children[node.unique_id]
        return f"upstream of {some([display_name(user) for user in users], 3) or 'the selection'}"

    width = min(60, max((len(display_name(node.unique_id)) for node in plan.nodes), default=0))
    lines = [plan_headline(plan), ""]
    lines += [f"  {kind_of(n.unique_id):<10} {display_name(n.unique_id):<{width}}  {why(n)}" for n in plan.nodes]
    if plan.stops:
        lines += ["", "Stops at these, each of which is built, with what it needs, only if its table is missing:"]
        lines += [f"  {kind_of(node):<10} {display_name(node)}" for node in plan.stops]
    if plan.steps:
        lines += [
            "",
            "Steps:",
            *(f"  {step.split('.')[1].partition('_')[0]:<10} {display_name(step)}" for step in plan.steps),
        ]
    if plan.unresolved:
        lines += [
            "",
            f"Unresolved until a build looks at the warehouse, so shown for every source: {some(plan.unresolved)}",
        ]
    if plan.left_out:
        lines += ["", "Left out:"]
    for entry in plan.left_out:
        lines.append(f"  {kind_of(entry['unique_id']):<10} {display_name(entry['unique_id'])}: {entry['reason']}")
    return "\n".join(lines)
