"""The run report: one HTML page, with no script and nothing to load."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from runner import phrases
from runner.project.plan import has_run, is_failure
from runner.reporting.overview.document import PAGE
from runner.reporting.pages import template
from runner.reporting.report.timeline import lay_out
from runner.reporting.report.trends import is_relation
from runner.reporting.savings import saved
from runner.reporting.status import RunStatus

Usual = Callable[[str], tuple[float, float] | None]

_MOST_RANKED = 10


def render(status: RunStatus, parents: Mapping[str, Sequence[str]], usual: Usual) -> str:
    nodes = dict(sorted(status.nodes.items(), key=lambda item: _phase(item[0])))
    return template("report/page.html").render(
        run=msgspec.to_builtins(status),
        overview=_overview_link(status),
        nodes=nodes,
        failures={node: result for node, result in nodes.items() if is_failure(result)},
        warnings={node: result for node, result in nodes.items() if result["status"] == "warn"},
        reused={node: result for node, result in nodes.items() if "reused_from" in result},
        saved=saved(status),
        timeline=lay_out(nodes, parents, status.waits, status.threads),
        slowest=_ranked(nodes, "seconds", lambda node: (usual(node) or (None, None))[0]),
        dearest=_ranked(nodes, "bytes_billed", lambda node: (usual(node) or (None, None))[1]),
        what_cost_counts=phrases.WHAT_IT_COUNTS,
    )


def _phase(node: str) -> int:
    """The order of a run: the steps before, the sources that they checked, the build, and the steps after."""
    starts = {"step.before": 0, "source.": 1, "step.": 3}
    return next((phase for start, phase in starts.items() if node.startswith(start)), 2)


def _overview_link(status: RunStatus) -> str | None:
    return f"{status.report.rpartition('runs/')[0]}{PAGE}" if status.report else None


def _ranked(nodes: Mapping[str, Any], key: str, usual: Callable[[str], float | None]) -> list[dict[str, Any]]:
    values = {node: result[key] for node, result in nodes.items() if is_relation(node) and result.get(key)}
    ranked = [node for node in sorted(values, key=values.__getitem__, reverse=True) if has_run(nodes[node])]
    return [
        {"node": node, "value": values[node], "usual": usual(node), "share": values[node] / values[ranked[0]] * 100}
        for node in ranked[:_MOST_RANKED]
    ]
