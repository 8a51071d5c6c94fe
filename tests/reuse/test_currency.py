"""Each part of a record counts, and a retry forgives only what a slow run would have met."""

from dataclasses import replace

import msgspec
import pytest

from runner.project.reasons import Explanation, Why
from runner.records import Built, Recipe, Trace
from runner.reuse.currency import Input, Observation, RequestState, decide
from runner.warehouse.base import Description

RECIPE, EDITED = Recipe(*"abcdefg"), Recipe(*"Abcdefg")
PARENT, SOURCE, OWN = Input("stg", "p1"), Input("raw.orders", "s1", is_source=True), Description("table", "o1")
BUILT = Built(
    recipe=RECIPE,
    trace=Trace(),
    sql="sql",
    statement="sql",
    inputs={"p": "p1", "s": "s1"},
    stamp="o1",
    request="first",
    attempt=2,
    at=1000,
    job="daily",
)
PRESENT = Observation(RECIPE, "sql", {"p": PARENT, "s": SOURCE}, sql="sql", own=OWN)
ANOTHER, RETRY = RequestState("second", now=1060), RequestState("first")
BUFFER = "has a streaming buffer"


def with_source(**changes):
    return {"inputs": {"p": PARENT, "s": replace(SOURCE, **changes)}}


def outcome(state, must_build=None, built=None, **changes):
    record = msgspec.structs.replace(BUILT, **built or {})
    return decide(record, replace(PRESENT, **changes), state, must_build)


def test_a_current_node_is_reused_unless_the_run_wants_it_or_it_has_no_record():
    assert outcome(ANOTHER).reason.why is Why.CURRENT
    assert (outcome(ANOTHER, Why.NAMED).reuses, outcome(RETRY, Why.NAMED).reuses) == (False, True)
    assert not decide(None, PRESENT, RETRY, None).reuses


@pytest.mark.parametrize(
    ("changes", "why", "a_retry_forgives"),
    [
        ({"own": replace(OWN, stamp="o2")}, "its table was changed or dropped", False),
        ({"inputs": {"p": replace(PARENT, stamp="p2")}}, "stg changed", False),
        ({"inputs": {"new": PARENT}}, "stg changed", False),
        ({"statement": "other", "recipe": EDITED}, "its code or settings changed", False),
        ({"statement": "other", "day": "tomorrow"}, "the date changed", False),
        ({"never": Explanation(Why.REFRESH), "mode": "refresh"}, "a full refresh was asked for", False),
        ({"input_columns": "new", "built": {"input_columns": "old"}}, "the columns of its inputs changed", False),
        ({"statement": "other", "sql": "other"}, "its compiled SQL changed", False),
        ({"statement": "other", "sql": "other", "may_vary": True}, "its compiled SQL changed", True),
        ({"statement": "other", "sql": "other", "built": {"is_anew": True}}, Why.FIRST_INCREMENT.value, True),
        ({"runs_otherwise": True, "recipe": EDITED}, "its code or settings changed", False),
        ({"built": {"trace": None}}, "its record does not say what its last build used", True),
        ({"built": {"fittings": frozenset("a")}}, "a description, label or index of its table was changed", False),
        ({"own": Description("table", "", doubt="could not be checked")}, "its table could not be checked", False),
        ({"built": {"stamp": ""}}, "its table could not be checked after its last build", False),
        (
            {"statement": "other", "recipe": EDITED, "own": replace(OWN, stamp="o2"), **with_source(stamp="s2")},
            "its code or settings changed; its table was changed or dropped; raw.orders changed",
            False,
        ),
        (with_source(stamp="s2"), "raw.orders changed", True),
        (with_source(doubt=BUFFER), f"raw.orders {BUFFER}", True),
        ({"own": replace(OWN, doubt=BUFFER)}, f"it {BUFFER}", True),
        ({"impurity": Explanation(Why.IMPURE, detail="calls rand")}, "calls rand", True),
        ({"never": Explanation(Why.PYTHON)}, "it is a Python model", True),
        ({"reads_itself": True}, "it reads itself, and its last run still changed its rows", True),
        ({"built": {"statement": ""}}, "its last build left too little to compare with", True),
        ({"built": {"has_warned": True}}, "it warned last time", True),
    ],
)
def test_what_makes_a_node_stale(changes, why, a_retry_forgives):
    decision = outcome(ANOTHER, **changes)
    assert (decision.reuses, str(decision.reason)) == (False, why)
    assert outcome(RETRY, **changes).reuses == a_retry_forgives


@pytest.mark.parametrize(
    "changes",
    [
        {"recipe": EDITED},
        {"reads_itself": True, "built": {"is_settled": True}},
        {"input_columns": "same", "built": {"input_columns": "same"}, **with_source(stamp="s2")},
    ],
)
def test_what_leaves_a_node_current(changes):
    assert outcome(ANOTHER, **changes).reason.why is Why.CURRENT


@pytest.mark.parametrize("moved", [with_source(stamp="s2"), with_source(doubt=BUFFER)])
def test_a_source_above_a_later_failure_or_of_a_complete_request_is_not_forgiven(moved):
    suspected = [replace(RETRY, suspects={"s": attempt}) for attempt in (1, 2, 3)]
    retries = [*suspected, replace(RETRY, was_complete=True)]
    assert [outcome(retry, **moved).reuses for retry in retries] == [True, False, False, False]
    assert all(outcome(retry, Why.NAMED).reuses for retry in retries)


def test_build_after_excuses_only_moved_inputs_and_only_for_a_while():
    moved = with_source(stamp="s2") | {"stands_for": 100}
    standing = outcome(ANOTHER, **moved)
    assert (standing.reuses, standing.reason.why) == (True, Why.MAY_LAG)
    for change in ({"now": 1100}, {"now": 999}, {"forbids_lag": True}):
        assert not outcome(replace(ANOTHER, **change), **moved).reuses
    for change in ({"recipe": EDITED}, {"own": replace(OWN, stamp="gone")}, {"mode": "refresh"}):
        assert not outcome(ANOTHER, **moved, **change).reuses


@pytest.mark.parametrize(
    ("state", "moved"),
    [
        (replace(RETRY, was_complete=True), with_source(stamp="s2")),
        (replace(RETRY, suspects={"s": 2}), with_source(stamp="s2")),
        (RETRY, {"inputs": {"p": replace(PARENT, stamp="p2")}}),
    ],
)
def test_a_retry_builds_a_view_whose_sql_moved_with_an_input_that_is_not_forgiven(state, moved):
    view = {"input_columns": "same", "built": {"input_columns": "same"}}
    assert outcome(state, **view, **moved).reuses
    assert outcome(state, **view, statement="other").reuses
    assert not outcome(state, **view, **moved, statement="other").reuses
