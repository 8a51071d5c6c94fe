"""What the worker asks of dbt, in the runner's own types."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Protocol

from runner.project.graph import Project
from runner.project.mentions import Mentions
from runner.project.node import Compiled, Hook, NodeSpec, Templates
from runner.project.plan import NodeResult, Plan, Step
from runner.project.pull_request import PullRequest
from runner.protocol import Survey
from runner.records import Batch, Recipe, Trace
from runner.reuse.currency import Decision
from runner.sql import Name
from runner.warehouse.base import Warehouse
from runner.worker.claims import Turns


class Failure(Exception):
    """A template or a query has failed. The message is fit for the log."""


@dataclass(frozen=True)
class Scene:
    """What a rehearsal is shown. By default it is this run, with no one-off flags and nothing selected."""

    is_another_run: bool = False
    has_flags: bool = False
    # In `results`, they have all succeeded.
    selected: tuple[str, ...] = ()


ORDINARY = Scene()


@dataclass
class Rehearsal:
    # The SQL that some templates render to, and the queries that their Jinja sends on the way.
    statements: list[str] = field(default_factory=list)
    # False if a template asked the warehouse something, so that a real run may render it otherwise.
    is_exact: bool = True
    # One of them could not go on without an answer.
    has_stopped: bool = False


@dataclass(frozen=True)
class Execution:
    """How dbt's run of a node went."""

    status: str
    seconds: float = 0
    bytes_billed: int = 0
    # The tables that the warehouse says its statements read.
    referenced: Collection[Name] = ()
    rows_affected: int | None = None
    message: str = ""
    # For a test that counts them.
    failing_rows: int | None = None
    # The keys of what it used once it was compiled, and what the project's macros made its materialization send.
    used: frozenset[str] = frozenset()
    sent: Sequence[str] = ()


class Witness(Protocol):
    """It is told how a node's run goes."""

    @property
    def has_served(self) -> bool: ...

    def before_statement(self, is_sql: bool, used: frozenset[str]) -> str: ...

    def after_statement(self, rows_affected: int | None) -> None: ...

    def after_commit(self) -> None: ...

    def after_hook(self, hook: str) -> None: ...

    def after_batch(self, batch: Batch) -> None: ...


class Listener(Protocol):
    """It is told what the project's own Jinja is about to do. `holder` is a node, a step or a phase of hooks."""

    def before_query(self, holder: str, sql: str, used: Collection[str]) -> None:
        """A `Failure` keeps it from being sent."""

    def before_lookup(self, holder: str, table: Name) -> None: ...


class Task(Protocol):
    """One node on its thread. It ends with `run`, `leave` or `fail`."""

    unique_id: str
    is_batched: bool

    @property
    def is_refresh(self) -> bool: ...

    def batches_within(self, span: Batch) -> list[Batch]: ...

    def batches_following(self, latest: Batch) -> list[Batch]:
        """From the first that would be run one period after the run whose last batch that was."""

    def start_afresh(self) -> None:
        """Give it a full refresh."""

    def run(self, choose: Callable[[Compiled], Decision], triggers: Sequence[str], witness: Witness) -> Execution:
        """Compile it, and do what `choose` decides. If there are `triggers`, they are all that its Jinja sees."""

    def leave(self, why: str) -> None: ...

    def fail(self, why: str) -> None: ...

    def disown(self, execution: Execution, why: str) -> Execution:
        """Turn what it has run into a failure."""

    def preview(self) -> Compiled | None:
        """Compile it on the side. None if that fails."""

    def replace_table(self, statement: str | None) -> None:
        """Drop its table, and make it again with the statement, if there is one."""


class Conductor(Protocol):
    """What the engine calls while it runs a plan."""

    turns: Turns

    def usual_seconds(self, nodes: Collection[str]) -> dict[str, float]: ...

    def after_start_hooks(self) -> None: ...

    def note_skipped(self, task: Task, window: Sequence[Batch]) -> None:
        """For a microbatch model that has a table."""


class Specs(Protocol):
    """One for each node that writes a table or is a test."""

    project_name: str

    @property
    def tables(self) -> Mapping[str, Name]: ...

    @property
    def sources(self) -> Mapping[str, Name]: ...

    @property
    def tests(self) -> Sequence[str]: ...

    @property
    def overriding_code(self) -> str:
        """The project's macros that take the place of those of dbt's that run in a build."""

    @property
    def mentions(self) -> Mentions: ...

    @property
    def own_mentions(self) -> Mentions:
        """Without the macros of packages."""

    @property
    def own_tables(self) -> Collection[Name]:
        """Those that the project itself builds or declares as sources, and not a package."""

    def __getitem__(self, unique_id: str) -> NodeSpec: ...

    def __contains__(self, unique_id: object) -> bool: ...

    def values(self) -> Collection[NodeSpec]: ...

    def recipe(self, unique_id: str, trace: Trace | None) -> Recipe:
        """Its code, and all that the trace names, as they are now."""

    def given(self, keys: Collection[str]) -> dict[str, str]:
        """A digest of each of these vars and variables that the run was given."""

    def definitions_of(self, unique_id: str, keys: Collection[str]) -> dict[str, str]:
        """A digest of what each key of a trace stands for now, unless that is nothing."""

    def jinja_in_yaml(self, unique_id: str) -> str:
        """What the parse renders of its own and its sources' entries, which no trace shows."""

    def untraced_variables(self, unique_id: str) -> list[str]:
        """The keys of the variables in the YAML of its sources, and of those that a Python model may read."""

    def deferred_table(self, unique_id: str) -> Name | None:
        """What a run that defers may read in place of the node's own table."""

    def code_behind(self, unique_id: str) -> str:
        """All the Jinja that shapes a node, as it was written: its own, its macros', its YAML and its sources'."""

    def naming(self, table: Name) -> Collection[str]:
        """The nodes with a table whose code has the last part of this name as a word. It must be a node's."""

    def may_clear_first(self, unique_id: str) -> bool:
        """A pre-hook or its Jinja may do more than add rows to its table, before its own statement."""

    def may_read(self, unique_id: str, tables: Collection[Name]) -> bool:
        """Its SQL, its pre-hooks or their macros have the name of one of these, or it declares one."""

    @property
    def project_settings(self) -> str:
        """What each dbt_project.yml says of nodes, as it was written, and the macros that name their tables."""

    @property
    def target(self) -> str:
        """A digest of its name, database and schema."""

    def may_read_triggers(self, unique_id: str) -> bool: ...

    def holds_triggers(self, unique_id: str) -> bool:
        """The list was rendered into its config, a var or one of its sources before the build began."""

    def spelled_table(self, unique_id: str) -> str: ...


@dataclass(frozen=True)
class Freshness:
    result: NodeResult
    loaded_at: datetime | None


class Commands(Protocol):
    """dbt's other commands, on the project that is already parsed."""

    folder: Path

    @property
    def macro_names(self) -> list[str]: ...

    def run_operation(self, step: Step) -> None: ...

    def check_freshness(self, sources: Collection[str], with_hooks: bool = False) -> dict[str, Freshness]:
        """A result for each source that has a threshold, and for each hook."""

    def write_freshness(self, sources: Collection[str], path: Path) -> None:
        """Their latest results, as dbt's artifact."""

    def generate_docs(self, step: Step, is_alone: bool) -> None:
        """Leave dbt's three files in `folder`."""


@dataclass(frozen=True)
class Place:
    name: Name
    # As it stands in SQL.
    quoted: str


@dataclass(frozen=True)
class Move:
    """The two places of one node in a pull request's check."""

    production: Place
    own: Place
    # Production's table is of a kind that can be cloned.
    is_native: bool
    has_table: bool
    had_grants: bool


class Relocation(Protocol):
    """What a pull request's check needs besides a build."""

    @property
    def disabled_tables(self) -> dict[str, Name]: ...

    def follow_sources(self) -> None:
        """From now on, a source that names a model's table is that model's child."""

    def move(
        self, nodes: Collection[str], request: PullRequest, starts_from: Mapping[str, Name | None]
    ) -> dict[str, Move]:
        """It also takes the project's hooks away. `starts_from` has the nodes that begin from a copy or nothing."""

    def current_node(self) -> str: ...

    def querying_for(self, unique_id: str) -> AbstractContextManager[None]: ...

    def columns(self, place: Place) -> dict[str, str]: ...

    def row(self, sql: str) -> Sequence[int]: ...

    def keys_of(self, unique_id: str) -> list[list[str]]:
        """Each set of columns that its config or its tests call unique."""


class Engine(Protocol):
    """A parsed project, ready to be built."""

    invocation_id: str
    # The ways in which this run's id and time can show in SQL.
    run_values: list[str]
    threads: int
    # Of the vars that the run was given.
    var_names: list[str]
    # The profile's database and schema.
    home: Name
    # The run has a backfill's window, or `--state`.
    has_window: bool
    has_state: bool
    # A window or a full refresh.
    has_one_off_flags: bool
    # What dbt took for the selection, from whichever flag or variable.
    selection_words: list[str]

    @property
    def project(self) -> Project: ...

    @property
    def specs(self) -> Specs: ...

    @property
    def warehouse(self) -> Warehouse: ...

    @property
    def commands(self) -> Commands: ...

    @property
    def relocation(self) -> Relocation: ...

    @property
    def hooks(self) -> list[Hook]: ...

    def templates(self, unique_id: str) -> Templates: ...

    def rehearse(self, unique_id: str, templates: Sequence[str], scene: Scene = ORDINARY) -> Rehearsal:
        """Render them as on an ordinary run, when the node's table exists, without touching the warehouse."""

    def survey(self, nodes: Collection[str], refusal: str | None) -> Survey: ...

    def load_times_in_state(self) -> dict[str, datetime | None] | None: ...

    def modified_since(self, manifest: Path) -> set[str] | None:
        """By dbt's own comparison. None if it cannot read that manifest."""

    def note_written(self, tables: Collection[Name]) -> None:
        """Another run has written them."""

    def spare_from_one_off_flags(self, nodes: Collection[str]) -> list[str]:
        """Give those whose parse cannot be undone."""

    def trace(self, listener: Listener) -> None:
        """From now on. It comes before any step or node."""

    def execute(
        self, plan: Plan, began: float, conductor: Conductor, run_node: Callable[[Task], NodeResult | None]
    ) -> dict[str, Execution]:
        """Run the project's hooks and the plan. `run_node` gives what it has to add to a node's result."""

    def as_step(self, step_id: str) -> AbstractContextManager[None]:
        """The step has started, and its queries carry its label. Whatever goes wrong inside is a `Failure`."""

    def report(self, unique_id: str, result: NodeResult, started_at: float | None) -> None:
        """For a step, or for a source that it has checked."""

    def write_artifacts(self) -> Path: ...
