"""What to build and what came of it: the data that the supervisor and the worker exchange."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Final, Literal, NotRequired, TypedDict, TypeVar

T = TypeVar("T")
Reason = Literal["selected", "upstream", "test"]
StepCommand = Literal["run-operation", "source freshness", "docs generate"]
OPERATION: Final = "run-operation"
FRESHNESS: Final = "source freshness"
DOCS: Final = "docs generate"
STEP_COMMANDS: tuple[StepCommand, ...] = (OPERATION, FRESHNESS, DOCS)
NODE_COMMANDS = ("build", "run", "test", "seed", "snapshot")

# An allow-list: dbt has statuses such as "partial success".
GOOD_STATUSES = frozenset({"success", "pass", "warn", "no-op"})
# The node has no verdict of its own.
UNDONE_STATUSES = frozenset({"pending", "running", "skipped", "cancelled"})
# Reasons to build that only repeat the run's settings.
WHY_NAMED, WHY_NO_REUSE = "the selection names it", "DBT_RUNNER_REUSE is none"


@dataclass(frozen=True)
class Selection:
    select: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    selector: str | None = None
    nodes: tuple[str, ...] = ()
    upstream: bool = True
    # No step has one, and stored digests are made from a step's `repr`.
    upstream_stop: tuple[str, ...] = field(default=(), repr=False)
    # The variable or flag that each part came from, for messages.
    sources: Mapping[str, str] = field(default_factory=dict)
    command: str = "build"

    @property
    def identity(self) -> list[object]:
        parts: list[object] = [sorted(self.select), sorted(self.exclude), self.selector, sorted(self.nodes)]
        if self.command != "build":
            return [*parts, self.command]
        return [*parts, self.upstream, *sorted(self.upstream_stop if self.upstream and not self.nodes else ())]

    def as_command(self) -> list[str]:
        """For dbt to show in Jinja and in its artifacts. The plan alone decides what is built."""
        if self.command not in NODE_COMMANDS:
            # A step that runs alone needs only a parse, which `build` gives.
            return ["build"]
        select = self.select or [display_name(node) for node in self.nodes]
        parts = {"--select": select, "--exclude": self.exclude, "--selector": [self.selector] if self.selector else []}
        return [self.command, *(word for flag, words in parts.items() if words for word in (flag, *words))]


@dataclass(frozen=True)
class Step:
    """A dbt command that runs before or after the nodes."""

    command: StepCommand
    macro: str = ""
    # As YAML.
    args: str = "{}"
    selection: Selection = field(default_factory=Selection)
    compiles: bool = False
    is_static: bool = False
    output: str | None = None

    @property
    def name(self) -> str:
        return f"{self.command} {self.macro}".strip()


@dataclass(frozen=True)
class PlannedNode:
    unique_id: str
    reason: Reason
    # The nearest planned ancestors.
    parents: list[str] = field(default_factory=list)
    full_refresh: bool = False
    # Running it twice would double its rows.
    appends: bool = False
    # It depends on DBT_RUN_TRIGGERS. Worked out only for a run with triggers.
    reads_triggers: bool = False
    # The selection itself brings it, as opposed to its being added for an ancestor.
    is_named: bool = True
    # A seed that is added only because a source has its table's name.
    is_behind_source: bool = False
    # The walk upstream would have stopped at it, but its table was missing.
    is_stop: bool = False


class LeftOut(TypedDict):
    unique_id: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """`nodes` lists parents before their children."""

    nodes: list[PlannedNode]
    left_out: list[LeftOut] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Terms that only a build can resolve. They are planned as matching every source.
    unresolved: list[str] = field(default_factory=list)
    # A node or a hook may read DBT_RUN_TRIGGERS.
    reads_triggers: bool = False
    # The ids of the steps, in their order: `step.before_1.source freshness`.
    steps: list[str] = field(default_factory=list)
    # The run has --empty or --sample, and so builds no real data.
    is_sampled: bool = False
    # The ancestors at which the walk upstream stopped.
    stops: list[str] = field(default_factory=list)
    # Those that are excluded too, and so are never built.
    excluded_stops: list[str] = field(default_factory=list)

    @property
    def parents(self) -> dict[str, list[str]]:
        return {node.unique_id: node.parents for node in self.nodes}


class NodeResult(TypedDict):
    status: str
    seconds: NotRequired[float]
    started_at: NotRequired[float]
    thread: NotRequired[str]
    file: NotRequired[str]
    message: NotRequired[str]
    rows: NotRequired[int]
    bytes_processed: NotRequired[int]
    bytes_billed: NotRequired[int]
    # BigQuery hid what a query billed, so the sizes of the tables that it read are counted.
    bytes_billed_is_bound: NotRequired[bool]
    slot_ms: NotRequired[int]
    estimated_usd: NotRequired[float]
    job_id: NotRequired[str]
    compiled_sql: NotRequired[str]
    # Why it was built, reused or left as it is.
    why: NotRequired[str]
    # The run that built a reused node, and what building it took then.
    reused_from: NotRequired[str]
    saved_seconds: NotRequired[float]
    saved_bytes: NotRequired[int]
    # The columns that alone kept it from being reused.
    audit_candidates: NotRequired[list[str]]
    # It is only compiled, into its readers.
    is_ephemeral: NotRequired[bool]
    # In status.json, if a secret was masked in the node's id: the SHA-256 of the true one.
    id_sha256: NotRequired[str]


class Wait(TypedDict):
    """A time for which a run was held up by another."""

    # A table, or a lock.
    what: str
    run_id: str
    started_at: float
    # Missing while it lasts.
    seconds: NotRequired[float]


def is_good(result: NodeResult) -> bool:
    return result["status"] in GOOD_STATUSES


def is_failure(result: NodeResult) -> bool:
    return not is_good(result) and result["status"] not in UNDONE_STATUSES


def is_inlined(result: NodeResult) -> bool:
    """An ephemeral model that has compiled. It is good, and nothing was built."""
    return result.get("is_ephemeral", False) and is_good(result)


def has_run(result: NodeResult) -> bool:
    """Its time and its cost are those of a build."""
    return not ("reused_from" in result or is_inlined(result) or result["status"] in ("no-op", "skipped", "pending"))


def kind_of(unique_id: str) -> str:
    return unique_id.partition(".")[0]


def is_around_build(unique_id: str) -> bool:
    """A hook or a step. It runs in every attempt, and is not counted among the nodes."""
    return kind_of(unique_id) in ("operation", "step")


def is_test(unique_id: str) -> bool:
    return kind_of(unique_id) in ("test", "unit_test")


def display_name(unique_id: str) -> str:
    """`model.shop.orders` is `orders`. A generic test loses the hash at its end."""
    parts = unique_id.split(".")[2:] or [unique_id]
    return ".".join(parts[:-1] if kind_of(unique_id) == "test" and len(parts) > 1 else parts)


def id_sha256(unique_id: str) -> str:
    """It stands for an id in which a secret is masked."""
    return hashlib.sha256(unique_id.encode()).hexdigest()


def reachable(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """`start` and all that can be reached from it."""
    found = set(start)
    waiting = list(found)
    while waiting:
        for neighbour in neighbours(waiting.pop()):
            if neighbour not in found:
                found.add(neighbour)
                waiting.append(neighbour)
    return found


def children_of(parents: Mapping[str, Iterable[str]]) -> defaultdict[str, list[str]]:
    children = defaultdict(list)
    for child, its_parents in parents.items():
        for parent in its_parents:
            children[parent].append(child)
    return children
