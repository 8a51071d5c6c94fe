"""Whether building a node now would give what is already there. Pure functions: what cannot be shown is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from runner.project.reasons import Explanation, Why
from runner.records import Batch, Built, Recipe, TableRecord
from runner.sql import Name
from runner.warehouse.base import Description


@dataclass(frozen=True)
class Input:
    label: str
    stamp: str
    # Why an equal stamp does not show that it is unchanged.
    doubt: str | None = None
    # No node of the project writes it.
    is_source: bool = False
    # For a source that a step may have loaded: a digest that stays the same if it staged the same rows again.
    load: str = ""


@dataclass(frozen=True)
class Observation:
    """What a build of the node would be, if it began now."""

    recipe: Recipe
    statement: str
    inputs: Mapping[str, Input]
    # Its own table, if that was worth a look.
    own: Description | None = None
    # Set for a node that needs only the columns of its inputs.
    input_columns: str = ""
    # Why no build of it can be shown to be current, whatever the stamps say.
    never: Explanation | None = None
    impurity: Explanation | None = None
    reads_itself: bool = False
    mode: str = ""
    day: str = ""
    # The model's own `build_after`, in seconds.
    stands_for: float = 0
    # The other tables that its hooks and Jinja write. None if they could write any.
    writes: frozenset[Name] | None = frozenset()
    # The columns that hold all of its impurity.
    audit_candidates: Sequence[str] = ()
    # It could change its own rows again and again, in place, which only a stamp of their values would show.
    may_churn: bool = False


@dataclass(frozen=True)
class RequestState:
    id: str
    now: float = 0
    serves_trigger: bool = False
    # For each source upstream of a failure: the attempt in which that happened.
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

    @property
    def reuses(self) -> bool:
        return self.action is Action.REUSE

    @property
    def executes(self) -> bool:
        return self.action in (Action.BUILD, Action.FINISH_HOOKS)


def loaded(key: str) -> str:
    """Among the suspects, a source into which that attempt's own step has loaded other rows."""
    return f"loaded {key}"


def decide(built: Built | None, seen: Observation, request: RequestState, must_build: Why | None) -> Decision:
    """`built` is None if the record is missing, damaged or dirty. `must_build` is the run's own reason, if any."""
    if built is None:
        return Decision(Action.BUILD, Explanation(must_build or Why.NO_RECORD))
    has_moved = bool(seen.own and seen.own.stamp != built.stamp)
    if built.request == request.id and not (has_moved or retry_obstacle(built, seen, request)):
        return Decision(Action.REUSE, Explanation(Why.EARLIER_ATTEMPT), reused=built)
    if must_build or has_moved:
        return Decision(Action.BUILD, Explanation(must_build or Why.TABLE_CHANGED))
    if not (reason := _staleness(built, seen)):
        return Decision(Action.REUSE, Explanation(Why.CURRENT), reused=built)
    if _may_stand(built, seen, request):
        return Decision(Action.REUSE, Explanation(Why.MAY_LAG), reused=built)
    return Decision(Action.BUILD, reason)


def _staleness(built: Built, seen: Observation) -> Explanation | None:
    if seen.never:
        return seen.never
    if seen.own and seen.own.doubt:
        return Explanation(Why.IN_DOUBT, "it", seen.own.doubt)
    if built.has_warned:
        return Explanation(Why.WARNED)
    if reason := _input_change(built, seen) or seen.impurity:
        return reason
    if not built.statement:
        return Explanation(Why.NOTHING_TO_COMPARE)
    if seen.statement != built.statement:
        if seen.recipe != built.recipe:
            return Explanation(Why.CODE_CHANGED)
        return Explanation(Why.DATE_CHANGED if seen.day != built.day else Why.SQL_CHANGED)
    return Explanation(Why.UNSETTLED) if seen.reads_itself and not built.is_settled else None


def _input_change(built: Built, seen: Observation) -> Explanation | None:
    if seen.input_columns:
        return None if seen.input_columns == built.input_columns else Explanation(Why.COLUMNS_CHANGED)
    for key, now in seen.inputs.items():
        if now.doubt:
            return Explanation(Why.IN_DOUBT, now.label, now.doubt)
        if built.inputs.get(key) != now.stamp:
            return Explanation(Why.INPUT_CHANGED, now.label)
    return None


def retry_obstacle(built: Built, seen: Observation, request: RequestState) -> bool:
    """For work of the same request. Clocks and moving sources are forgiven, since a slow run would have met them."""
    if (built.recipe, built.mode, built.day) != (seen.recipe, seen.mode, seen.day):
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
        if now.load and (now.doubt or (has_moved and now.load != built.loads.get(key))):
            return True
        # Someone may have mended a source that was upstream of a failure.
        is_suspect = request.was_complete or request.suspects.get(key, -1) >= built.attempt
        if (is_suspect and (has_moved or now.doubt)) if now.is_source else has_moved:
            return True
    return False


def _may_stand(built: Built, seen: Observation, request: RequestState) -> bool:
    is_young = 0 <= request.now - built.at < seen.stands_for
    return is_young and not (request.serves_trigger or seen.mode or built.is_one_off) and built.recipe == seen.recipe
