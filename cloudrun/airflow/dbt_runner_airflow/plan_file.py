"""From the output of `dbt-runner plan --json` to tasks and their edges."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .settings import digest

_SELECTION = ("select", "exclude", "selector", "nodes")
_TESTS = ("test", "unit_test")
# Exposures and the like build nothing.
_KINDS = ("model", "seed", "snapshot", "function", *_TESTS)


@dataclass
class Step:
    # A node, then the tests that read it alone.
    nodes: list[str]
    after: list[str]
    is_selected: bool = False
    appends: bool = False
    # A seed that was added only because a source has its table's name.
    is_behind_source: bool = False
    name: str = ""


@dataclass(frozen=True)
class PlanFile:
    selection: dict[str, Any]
    fingerprint: str
    nodes: frozenset[str]
    # Where the walk upstream stopped. They have no tasks.
    stops: frozenset[str]
    # By first node, parents first.
    steps: dict[str, Step]


def has_task(node: str) -> bool:
    return node.partition(".")[0] in _KINDS


def is_dbt_command(node: str) -> bool:
    """One of `before` and `after`, which status.json lists among the nodes."""
    return node.startswith("step.")


def sha256_of(node: str) -> str:
    return hashlib.sha256(node.encode()).hexdigest()


def read(path: Path) -> PlanFile:
    try:
        plan = json.loads(path.read_bytes())
        if plan["format"] != 1:
            raise ValueError(f"format {plan['format']} is not known")
        selection = {name: value for name in _SELECTION if (value := plan["selection"][name])}
        selection["upstream"] = plan["selection"]["upstream"]
        # A plan without a stop has every ancestor, so the job's own stop must not apply.
        selection["upstream_stop"] = plan["selection"].get("upstream_stop") or False
        stops = frozenset(plan.get("stops", ()))
        nodes = [node for node in plan["nodes"] if has_task(node["unique_id"])]
        fingerprint = plan["fingerprint"]
    except (OSError, ValueError, KeyError, TypeError) as problem:
        raise ValueError(f"{path} is no plan file ({problem!r}). Write it with `dbt-runner plan --json`.") from None
    if "nodes" in selection:
        selection["nodes"] = json.dumps(selection["nodes"])
    if not selection.keys() & {"select", "selector", "nodes"}:
        selection["select"] = "fqn:*"
    return PlanFile(selection, fingerprint, frozenset(node["unique_id"] for node in nodes), stops, _steps(nodes))


def _steps(nodes: list[dict[str, Any]]) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    shared_tests = []
    for node in nodes:
        unique_id, parents = node["unique_id"], [parent for parent in node["parents"] if parent in steps]
        is_test = unique_id.partition(".")[0] in _TESTS
        if is_test and len(parents) == 1:
            steps[parents[0]].nodes.append(unique_id)
            continue
        facts = node["reason"] == "selected", node["appends"], node.get("is_behind_source", False)
        steps[unique_id] = Step([unique_id], parents, *facts)
        if is_test:
            shared_tests.append(unique_id)
    _put_before_children(steps, shared_tests)
    _name(steps)
    return steps


def _put_before_children(steps: dict[str, Step], tests: list[str]) -> None:
    """As in dbt, a test of several nodes holds back whatever descends from all of them."""
    if not tests:
        return
    built = [node for node in steps if node.partition(".")[0] not in _TESTS]
    parents = {node: tuple(steps[node].after) for node in built}
    below: dict[str, set[str]] = {node: set() for node in built}
    for node in reversed(built):
        for parent in parents[node]:
            below[parent] |= below[node]
            below[parent].add(node)
    for test in tests:
        held = set.intersection(*[below[parent] for parent in steps[test].after] or [set()])
        for node in held:
            if held.isdisjoint(parents[node]):
                steps[node].after.append(test)


def _name(steps: dict[str, Step]) -> None:
    """`orders`, or the whole unique id where that would be ambiguous."""
    short = {node: node.split(".", 2)[2] for node in steps}
    uses = Counter([*short.values(), "start", "finish"])
    for node, step in steps.items():
        name = short[node] if uses[short[node]] == 1 else node
        step.name = "".join(c if c.isalnum() or c in "._-" else "_" for c in name)
        if step.name != name or len(name) > 150:
            step.name = f"{step.name[:120]}.{digest(node)}"
