"""Whether building a node now would give what is already there. Pure functions: what cannot be shown is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from runner.records import Built, Recipe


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
class Present:
    """What a build of the node would be, if it began now."""

    recipe: Recipe
    statement: str
    inputs: Mapping[str, Input]
    # None for a test, which has no table.
    own: Input | None = None
    # Set for a node that needs only the columns of its inputs.
    input_columns: str = ""
    # Why no build of it can be shown to be current, whatever the stamps say.
    never: str | None = None
    impurity: str | None = None
    reads_itself: bool = False
    mode: str = ""
    day: str = ""
    # The model's own `build_after`, in seconds.
    stands_for: float = 0


@dataclass(frozen=True)
class Circumstances:
    request: str
    now: float = 0
    serves_trigger: bool = False
    # For each source upstream of a failure: the attempt in which that happened.
    suspects: Mapping[str, int] = field(default_factory=dict)
    # The request was complete. No slow run can excuse a source that has moved.
    was_complete: bool = False


@dataclass(frozen=True)
class Decision:
    reuses: bool
    why: str
    is_current: bool = False


def loaded(key: str) -> str:
    """Among the suspects, a source into which that attempt's own step has loaded other rows."""
    return f"loaded {key}"


def decide(built: Built | None, present: Present, circumstances: Circumstances, must_build: str | None) -> Decision:
    """`built` is None if the record is missing, damaged or dirty. `must_build` is the run's own reason, if any."""
    if built is None:
        return Decision(False, must_build or "no complete build of it is on record")
    moved = own_change(built, present)
    if built.request == circumstances.request and not (moved or retry_obstacle(built, present, circumstances)):
        return Decision(True, "an earlier attempt built it")
    if must_build:
        return Decision(False, must_build)
    if not (why := moved or staleness(built, present)):
        return Decision(True, "it is current", is_current=True)
    if not moved and _may_stand(built, present, circumstances):
        return Decision(True, "its build_after has not passed")
    return Decision(False, why)


def own_change(built: Built, present: Present) -> str | None:
    if present.own and present.own.stamp != built.stamp:
        return "its table was changed or dropped"
    return None


def staleness(built: Built, present: Present) -> str | None:
    if present.never:
        return present.never
    if present.own and present.own.doubt:
        return f"it {present.own.doubt}"
    if built.has_warned:
        return "it warned last time"
    if why := _input_change(built, present):
        return why
    if present.impurity:
        return present.impurity
    if not built.statement:
        return "its last build left too little to compare with"
    if present.statement != built.statement:
        if present.recipe != built.recipe:
            return "its code or settings changed"
        return "the date changed" if present.day != built.day else "its compiled SQL changed"
    if present.reads_itself and not built.is_settled:
        return "it reads itself, and its last run still changed its rows"
    return None


def _input_change(built: Built, present: Present) -> str | None:
    if present.input_columns:
        return None if present.input_columns == built.input_columns else "the columns of its inputs changed"
    for key, now in present.inputs.items():
        if now.doubt:
            return f"{now.label} {now.doubt}"
        if built.inputs.get(key) != now.stamp:
            return f"{now.label} changed"
    return None


def retry_obstacle(built: Built, present: Present, circumstances: Circumstances) -> bool:
    """For work of the same request. Clocks and moving sources are forgiven, since a slow run would have met them."""
    if (built.recipe, built.mode, built.day) != (present.recipe, present.mode, present.day):
        return True
    if present.input_columns and present.input_columns != built.input_columns:
        return True
    # A view's Jinja can copy its inputs' rows into its SQL, and it then needs more of them than their columns.
    if present.input_columns and present.statement == built.statement:
        return False
    for key, now in present.inputs.items():
        if key not in built.inputs:
            return True
        has_moved = built.inputs[key] != now.stamp
        if now.load and (now.doubt or (has_moved and now.load != built.loads.get(key))):
            return True
        # Someone may have mended a source that was upstream of a failure.
        is_suspect = circumstances.was_complete or circumstances.suspects.get(key, -1) >= built.attempt
        if (is_suspect and (has_moved or now.doubt)) if now.is_source else has_moved:
            return True
    return False


def _may_stand(built: Built, present: Present, circumstances: Circumstances) -> bool:
    is_young = 0 <= circumstances.now - built.at < present.stands_for
    return is_young and not circumstances.serves_trigger and not present.mode and built.recipe == present.recipe
