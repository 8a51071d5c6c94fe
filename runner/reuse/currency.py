"""Whether building a node now would give what is already there. Pure functions: what cannot be shown is built."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from runner.project.reasons import Explanation, Why
from runner.project.trace import TRIGGERS
from runner.records import Batch, Built, Recipe, TableRecord
from runner.sql import Name
from runner.warehouse.base import Description

# After the first. A model can have hundreds of inputs.
_MOST_REASONS = 9


@dataclass(frozen=True)
class Input:
    label: str
    stamp: str
    # Why an equal stamp does not show that it is unchanged.
    doubt: str | None = None
    # No node of the project writes it.
    is_source: bool = False
    # It stands for tables that are not known by name, as a wildcard does.
    is_vague: bool = False


@dataclass(frozen=True)
class HookEffects:
    # The keys of tables.
    reads: set[str]
    writes: set[str]
    # It compares something with the id or the time of the run.
    picks_this_run: bool


@dataclass(frozen=True)
class Observation:
    """What a build of the node would be, if it began now."""

    # By the trace of its last build.
    recipe: Recipe
    statement: str
    inputs: Mapping[str, Input]
    # A digest of its own SQL, and the inputs of that alone.
    sql: str = ""
    row_inputs: Mapping[str, Input] = field(default_factory=dict)
    # The keys of its trace so far.
    used: frozenset[str] = frozenset()
    # A macro, var or variable that its last build used after it was compiled is not as it was.
    runs_otherwise: bool = False
    # Its SQL may differ between attempts by itself, through a value of the run or an answer from the warehouse.
    may_vary: bool = False
    is_anew: bool = False
    # Its own table, if that was worth a look.
    own: Description | None = None
    # Set for a node that needs only the columns of its inputs.
    input_columns: str = ""
    # Why no build of it can be shown to be current, whatever the stamps say.
    never: Explanation | None = None
    impurity: Explanation | None = None
    reads_itself: bool = False
    # It is no incremental model, and its SQL reads its table all the same.
    is_made_from_itself: bool = False
    mode: str = ""
    day: str = ""
    # Its SQL asks for the date, and not only for the time.
    reads_date: bool = False
    # Its SQL, or that of a view above it, may take only the newest rows of an input.
    ranks_input: bool = False
    # The model's own `build_after`, in seconds.
    stands_for: float = 0
    # The other tables that its hooks and Jinja write. None if they could write any.
    writes: frozenset[Name] | None = frozenset()
    # Those that they make anew or empty, and that its own rows do not come from. Another run may do so too.
    scratch: frozenset[Name] = frozenset()
    # The columns that hold all of its impurity.
    audit_candidates: Sequence[str] = ()
    # Its pre-hooks do more than prepare the session.
    prepares_tables: bool = False
    # The keys of the inputs that they may read.
    pre_hook_inputs: frozenset[str] = frozenset()
    # They may take rows out of its own table.
    clears_itself: bool = False
    post_hooks: Mapping[str, HookEffects] = field(default_factory=dict)
    # The list of triggers shapes its rows: by its own SQL, or by a table that a start hook or a step made from it.
    is_from_triggers: bool = False
    # The run's one-off values or its window shape its rows. In words, a way in which they do that was not foreseen.
    is_reached: bool = False
    one_off_route: str = ""

    @property
    def has_read_triggers(self) -> bool:
        return TRIGGERS in self.used


@dataclass(frozen=True)
class RequestState:
    id: str
    now: float = 0
    # It serves a trigger, or is a backfill or a full refresh.
    forbids_lag: bool = False
    # For each source above a failure, or that a retry's own SQL may have written: the attempt in which that happened.
    suspects: Mapping[str, int] = field(default_factory=dict)
    # The request was complete. No slow run can excuse a source that has moved.
    was_complete: bool = False


class Action(Enum):
    BUILD = auto()
    REUSE = auto()
    # Its rows are in the table already.
    FINISH_HOOKS = auto()
    FAIL = auto()


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: Explanation
    # What must be in the store before the node's first statement.
    mark: TableRecord | None = None
    # For a reused node: its build, and that build's new record if it needs one.
    reused: Built | None = None
    renewed: Built | None = None
    # For a microbatch model: the batches to run, and whether its table already holds others that it must keep.
    batches: Sequence[Batch] = ()
    keeps_rows: bool = False
    # Those of the batches that dbt itself would not run, and that are to be run only if they still give rows.
    loaded_before: Sequence[Batch] = ()
    finished_hooks: Sequence[str] = ()
    runs_pre_hooks: bool = False
    # The post-hooks that an earlier statement is owed, and that must run before this one.
    hooks_first: Sequence[str] = ()

    @property
    def reuses(self) -> bool:
        return self.action is Action.REUSE

    @property
    def executes(self) -> bool:
        return self.action in (Action.BUILD, Action.FINISH_HOOKS)


# Among the suspects: every source, and some table or other.
ANY_SOURCE, SOME_TABLE = "*", "?"


def loaded(key: str) -> str:
    """Among the suspects, a source into which that attempt's own step or hook has loaded other rows."""
    return f"loaded {key}"


def decide(built: Built | None, seen: Observation, request: RequestState, must_build: Why | None) -> Decision:
    """`built` is None if the record is missing, damaged or dirty. `must_build` is the run's own reason, if any."""
    if built is None:
        return Decision(Action.BUILD, Explanation(must_build or Why.NO_RECORD))
    own_change = _own_change(built, seen.own)
    if built.request == request.id and not (own_change or retry_obstacle(built, seen, request)):
        return Decision(Action.REUSE, Explanation(Why.EARLIER_ATTEMPT), reused=built)
    if must_build:
        return Decision(Action.BUILD, Explanation(must_build))
    reasons = [*_code_change(built, seen), *own_change, *_staleness(built, seen)]
    if not (reasons := reasons or list(_lack_of_proof(built, seen))):
        return Decision(Action.REUSE, Explanation(Why.CURRENT), reused=built)
    if not own_change and _may_stand(built, seen, request):
        return Decision(Action.REUSE, Explanation(Why.MAY_LAG), reused=built)
    first, *others = dict.fromkeys(reasons)
    return Decision(Action.BUILD, replace(first, also=tuple(others[:_MOST_REASONS])))


def _own_change(built: Built, own: Description | None) -> list[Explanation]:
    if own is None:
        return []
    if own.stamp == built.stamp:
        return [Explanation(Why.FITTINGS_CHANGED)] if built.fittings and built.fittings - own.fittings() else []
    if own.doubt and not own.stamp:
        return [Explanation(Why.IN_DOUBT, "its table", own.doubt)]
    return [Explanation(Why.TABLE_CHANGED if built.stamp or own.kind == "missing" else Why.NO_STAMP)]


def _code_change(built: Built, seen: Observation) -> Iterator[Explanation]:
    if built.trace is None:
        yield Explanation(Why.NO_TRACE)
    elif seen.runs_otherwise or (seen.statement != built.statement and seen.recipe != built.recipe):
        yield Explanation(Why.CODE_CHANGED)


def _staleness(built: Built, seen: Observation) -> Iterator[Explanation]:
    if seen.never:
        yield seen.never
    if seen.own and seen.own.doubt and seen.own.stamp:
        yield Explanation(Why.IN_DOUBT, "it", seen.own.doubt)
    if built.has_warned:
        yield Explanation(Why.WARNED)
    if seen.input_columns and seen.input_columns != built.input_columns:
        yield Explanation(Why.COLUMNS_CHANGED)
    for key, now in () if seen.input_columns else seen.inputs.items():
        if now.doubt:
            yield Explanation(Why.IN_DOUBT, now.label, now.doubt)
        elif built.inputs.get(key) != now.stamp:
            yield Explanation(Why.INPUT_CHANGED, now.label)
    if seen.impurity:
        yield seen.impurity
    if seen.day != built.day and seen.statement != built.statement:
        yield Explanation(Why.DATE_CHANGED)


def _lack_of_proof(built: Built, seen: Observation) -> Iterator[Explanation]:
    """Any other reason would bring these with it."""
    if not built.statement:
        yield Explanation(Why.NOTHING_TO_COMPARE)
    elif seen.statement != built.statement:
        yield Explanation(Why.FIRST_INCREMENT if built.is_anew and not seen.is_anew else Why.SQL_CHANGED)
    elif seen.reads_itself and not built.is_settled:
        yield Explanation(Why.UNSETTLED)


def retry_obstacle(built: Built, seen: Observation, request: RequestState) -> bool:
    """For work of the same request. Clocks and moving sources are forgiven, since a slow run would have met them."""
    if (built.recipe, built.mode, built.day) != (seen.recipe, seen.mode, seen.day):
        return True
    if built.sql and built.sql != seen.sql and not (seen.may_vary or built.is_anew):
        return True
    if seen.input_columns and seen.input_columns != built.input_columns:
        return True
    # A view's Jinja can copy its inputs' rows into its SQL, and it then needs more of them than their columns.
    if seen.input_columns and seen.statement == built.statement:
        return False
    for key, now in seen.inputs.items():
        if key not in built.inputs:
            return True
        has_moved = built.inputs[key] != now.stamp
        names = key, ANY_SOURCE, SOME_TABLE if now.is_vague else key
        is_suspect = request.was_complete or any(request.suspects.get(name, -1) >= built.attempt for name in names)
        if (is_suspect and (has_moved or now.doubt)) if now.is_source else has_moved:
            return True
    return False


def _may_stand(built: Built, seen: Observation, request: RequestState) -> bool:
    is_young = 0 <= request.now - built.at < seen.stands_for
    is_a_jobs = bool(built.job) and not built.is_one_off
    return is_young and is_a_jobs and not (request.forbids_lag or seen.mode) and built.recipe == seen.recipe
