"""Lays a run's nodes out by thread, and finds the chain that decided how long it took."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from runner.project.plan import NodeResult, Wait, children_of, has_run, is_test, kind_of

_ROUNDING = 0.005
_HOOKS, _FRESHNESS = "hooks and steps", "freshness"


class Span(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True)
class Bar:
    node: str
    status: str
    seconds: float
    # Percentages of the whole.
    left: float
    width: float
    is_critical: bool


@dataclass(frozen=True)
class Timeline:
    seconds: float
    lanes: dict[str, list[Bar]]
    critical_path: list[Bar]
    waits: list[Bar]
    # The time in which the run waited for another, and had no node running.
    held_up: float
    threads: int
    # All the nodes' time, shared out among the threads.
    work_per_thread: float

    @property
    def path_seconds(self) -> float:
        return sum(bar.seconds for bar in self.critical_path)

    @property
    def limit(self) -> Literal["wait", "threads", "path"]:
        """The build can be no shorter than its path or its work, so the largest of the three is what held it back."""
        if self.held_up > max(self.path_seconds, self.work_per_thread):
            return "wait"
        return "threads" if self.work_per_thread > self.path_seconds + _ROUNDING else "path"


def lay_out(
    nodes: Mapping[str, NodeResult], parents: Mapping[str, Sequence[str]], waits: Sequence[Wait], threads: int
) -> Timeline | None:
    starts = {node: result["started_at"] for node, result in nodes.items() if "started_at" in result}
    spans = {node: Span(at, at + nodes[node].get("seconds", 0)) for node, at in starts.items() if has_run(nodes[node])}
    waited = [Span(wait["started_at"], wait["started_at"] + wait.get("seconds", 0)) for wait in waits]
    if not (spans or waited):
        return None
    origin = min(span.start for span in (*spans.values(), *waited))
    total = max(max(span.end for span in (*spans.values(), *waited)) - origin, 0.001)

    def bar(name: str, status: str, start: float, end: float, is_critical: bool = False) -> Bar:
        return Bar(name, status, end - start, (start - origin) / total * 100, (end - start) / total * 100, is_critical)

    # A reused node takes no time, but its children still wait for its parents.
    links = {node: Span(start, start) for node, start in starts.items()}
    path = [node for node in critical_path(links | spans, parents) if node in spans]
    on_path = set(path)
    bars, lanes = {}, dict[str, list[Bar]]()
    for node in sorted(spans, key=spans.__getitem__):
        bars[node] = bar(node, nodes[node]["status"], *spans[node], node in on_path)
        lanes.setdefault(_lane_of(node, nodes[node]), []).append(bars[node])
    beside = {name: lanes.pop(name) for name in (_HOOKS, _FRESHNESS) if name in lanes}
    named = {f"thread {number}": lane for number, lane in enumerate(lanes.values(), 1)}
    threads = threads or len(named) or 1
    return Timeline(
        seconds=total,
        lanes=beside | named,
        critical_path=[bars[node] for node in path],
        waits=[
            bar(f"{w['what']}, from run {w['run_id']}", "wait", *span) for w, span in zip(waits, waited, strict=True)
        ],
        held_up=_covered([*waited, *spans.values()]) - _covered(spans.values()),
        threads=threads,
        work_per_thread=sum(each.seconds for lane in named.values() for each in lane) / threads,
    )


def _lane_of(node: str, result: NodeResult) -> str:
    """What runs around the build takes none of the build's threads."""
    if kind_of(node) == "source":
        return _FRESHNESS
    return _HOOKS if kind_of(node) == "step" or result.get("thread") == "main" else result.get("thread", "")


def _covered(spans: Iterable[Span]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def critical_path(spans: Mapping[str, Span], parents: Mapping[str, Sequence[str]]) -> list[str]:
    """The longest chain of nodes that waited for each other: what more threads could not shorten."""
    children = children_of(parents)
    # Of the longest chain that ends with each node.
    seconds, previous = dict[str, float](), dict[str, str | None]()
    for node in sorted(spans, key=spans.__getitem__):
        start, end = spans[node]
        awaited = list(parents.get(node, ()))
        if not is_test(node):
            # dbt runs a parent's data tests, and a model's own unit tests, first.
            awaited += [
                test for parent in parents.get(node, ()) for test in children[parent] if kind_of(test) == "test"
            ]
            awaited += [test for test in children[node] if kind_of(test) == "unit_test"]
        elif kind_of(node) == "unit_test":
            awaited = [parent for model in awaited for parent in parents.get(model, ())]
        earlier = [other for other in awaited if other in seconds and spans[other].end <= start + _ROUNDING]
        previous[node] = before = max(earlier, key=seconds.__getitem__, default=None)
        seconds[node] = end - start + (seconds[before] if before else 0)
    path = [max(seconds, key=seconds.__getitem__)] if seconds else []
    while path and (before := previous[path[-1]]):
        path.append(before)
    return path[::-1]
