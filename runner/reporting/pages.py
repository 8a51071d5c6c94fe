"""The HTML pages: a run's report, and the overview of all jobs. Neither has a script or anything to load."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from runner import phrases
from runner.logs.masking import Mask
from runner.project.plan import display_name, has_run, is_failure, is_inlined, kind_of
from runner.reporting.overview.document import PAGE, RUNS_KEPT, Overview, PastRun, seconds_of
from runner.reporting.status import RunStatus
from runner.reporting.timeline import lay_out
from runner.reporting.trends import Sample, is_relation

_MOST_RANKED = 10
_TONES = {
    "good": ("succeeded", "success", "pass"),
    "warn": ("warn", "stopped", "running", "running or killed", "held"),
    "none": ("idle", "busy", "skipped", "cancelled", "pending", "no-op"),
}
_KINDS = {"operation": "hook", "source": "source freshness"}


def render_report(status: RunStatus, parents: Mapping[str, Sequence[str]], usual: Mapping[str, Sample]) -> str:
    nodes = {node: status.nodes[node] for node in sorted(status.nodes, key=_phase)}
    return template("report_page.html").render(
        run=msgspec.to_builtins(status),
        overview=status.report and status.report.rpartition("runs/")[0] + PAGE,
        nodes=nodes,
        failures={node: result for node, result in nodes.items() if is_failure(result)},
        warnings={node: result for node, result in nodes.items() if result["status"] == "warn"},
        reused={node: result for node, result in nodes.items() if "reused_from" in result},
        saved=status.savings,
        timeline=lay_out(nodes, parents, status.waits, status.threads),
        slowest=_ranked(nodes, "seconds", usual),
        dearest=_ranked(nodes, "bytes_billed", usual),
    )


def _phase(node: str) -> int:
    """The order of a run: the steps before, the sources that they checked, the build, and the steps after."""
    starts = {"step.before": 0, "source.": 1, "step.": 3}
    return next((phase for start, phase in starts.items() if node.startswith(start)), 2)


def _ranked(nodes: Mapping[str, Any], key: str, usual: Mapping[str, Sample]) -> list[dict[str, Any]]:
    values = {node: result[key] for node, result in nodes.items() if is_relation(node) and result.get(key)}
    ranked = [node for node in sorted(values, key=values.__getitem__, reverse=True) if has_run(nodes[node])]
    return [
        {"node": node, "value": values[node], "usual": getattr(usual.get(node), key, None)}
        for node in ranked[:_MOST_RANKED]
    ]


class Figures:
    def __init__(self, runs: Sequence[PastRun]) -> None:
        successes = [run.seconds for run in runs if run.outcome == "succeeded" and run.seconds is not None]
        self.usual_seconds = statistics.median(successes) if successes else None
        self.longest_seconds = max((run.seconds or 0 for run in runs), default=0)
        self.bytes_billed = sum(run.bytes_billed for run in runs)
        self.bytes_billed_is_bound = any(run.bytes_billed_is_bound for run in runs)
        self.saved_bytes = sum(run.saved_bytes for run in runs)
        self.saved_seconds = sum(run.saved_seconds for run in runs)


def render_overview(overview: Overview, store: str, now: float, mask: Mask) -> str:
    rows, runs = overview.rows, [run for row in overview.jobs.values() for run in row.runs]
    tables = [
        {"target": target, "has_failed": table.has_failed, **msgspec.structs.asdict(table)}
        for target, of_target in overview.tables.items()
        for table in of_target.values()
    ]
    rank_by = "bytes_billed" if any(table["bytes_billed"] for table in tables) else "seconds"
    return template("overview_page.html").render(
        overview=overview,
        store=mask(store),
        now=now,
        ago=lambda time: phrases.ago(now - (seconds_of(time) if isinstance(time, str) else time)),
        rows=rows,
        troubled=sum(row.is_troubled for row in rows),
        running=sum(len(row.running) for row in rows),
        figures=Figures,
        runs=len(runs),
        total=Figures(runs),
        runs_kept=RUNS_KEPT,
        tables=sorted(tables, key=lambda table: (not table["has_failed"], table["built_at"], table["node"])),
        rank_by=rank_by,
        ranked=sorted((table for table in tables if table[rank_by]), key=lambda table: -table[rank_by])[:_MOST_RANKED],
        reports={run.run_id: run.report for run in runs if run.report},
    )


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {
        "name": display_name,
        "kind": lambda node: _KINDS.get(kind_of(node), kind_of(node).replace("_", " ")),
        "duration": phrases.duration,
        "size": phrases.size,
        "count": phrases.count,
        "dollars": phrases.dollars,
        "at_most": phrases.at_most,
        "tone": lambda status: next((tone for tone, statuses in _TONES.items() if status in statuses), "bad"),
        "href": _href,
        "minute": _minute,
    }
    pages.tests |= {"run": has_run, "inlined": is_inlined}
    return pages.get_template(name, globals={"what_cost_counts": phrases.WHAT_IT_COUNTS})


def _href(link: str | None) -> str:
    """A stored link is an address in Cloud Storage or a local path. Anything else is not followed."""
    if link and link.startswith("https://storage.cloud.google.com/"):
        return link
    return Path(link).as_uri() if link and Path(link).is_absolute() else ""


def _minute(time: str | float) -> str:
    moment = datetime.fromisoformat(time) if isinstance(time, str) else datetime.fromtimestamp(time, UTC)
    return f"{moment:%Y-%m-%d %H:%M}"
