"""What a model has served, by its receipts and by the warehouse."""

import pytest
from msgspec.structs import replace

from runner.records import CALLERS, Appends, Receipt
from runner.reuse import appends
from runner.warehouse.base import Description

MISSING = Description("missing", "")
A, BOTH, IN_DOUBT = {"a": True}, {"a": True, "b": True}, {"a": True, "b": False}


def table(rows, content=None):
    return Description("table", "stamp", content=content or f"{rows} rows", rows=rows)


def adding_b(**changes):
    """`a` has put two rows in the table, and the statement for `b` has been sent."""
    receipt = Receipt(tokens={"in": ["b"]}, state="begun", rows_before=2, content_before="2 rows", replaces=False)
    return Appends({"in": A}, latest=replace(receipt, **changes))


def served(record, now, job_has_landed=None):
    return appends.settle(record, now, lambda _: job_has_landed).served.get("in", {})


@pytest.mark.parametrize("now", [table(1), table(2), table(3), table(None)])
@pytest.mark.parametrize(("outcome", "expected"), [(True, BOTH), (False, A), (None, IN_DOUBT)])
def test_a_job_says_how_it_ended_whatever_the_size_of_the_table(now, outcome, expected):
    assert served(adding_b(job="j"), now, outcome) == expected


@pytest.mark.parametrize(
    ("state", "now", "expected"),
    [
        ("begun", table(2), A),
        ("begun", table(3), IN_DOUBT),
        ("replied", table(3), IN_DOUBT),
        ("committed", table(3), BOTH),
        ("committed", table(2, "two newer"), BOTH),
        ("committed", table(2), A),
        ("committed", Description("table", "", doubt="could not be checked"), IN_DOUBT),
        ("committed", table(0), {}),
        ("committed", MISSING, {}),
    ],
)
def test_with_no_job_a_change_counts_only_if_the_statement_was_committed(state, now, expected):
    assert served(adding_b(state=state), now) == expected


def test_a_statement_that_changed_no_row_has_served_nothing():
    assert served(adding_b(state="replied", job="j", rows_affected=0), table(3), True) == A


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (table(4), BOTH),
        (table(9), BOTH),
        (table(2), A),
        (table(2, "two others"), {"a": False, "b": False}),
        (table(3), {"a": False, "b": False}),
    ],
)
def test_rows_that_have_gone_since_they_landed(now, expected):
    assert served(appends.settle(adding_b(state="committed"), table(4), None), now) == expected


def test_a_doubt_ends_when_the_warehouse_can_tell():
    doubtful = appends.settle(adding_b(job="j"), table(3), lambda _: None)
    assert (served(doubtful, table(3), True), served(doubtful, table(3), False)) == (BOTH, A)


def test_a_refresh_that_landed_forgets_only_the_triggers_that_it_could_not_see():
    refreshing = adding_b(state="committed", replaces=True)
    assert (served(refreshing, table(2)), served(refreshing, table(2, "new"))) == (A, BOTH)
    assert served(replace(refreshing, reads_triggers=True), table(2, "new")) == {"b": True}


def test_consumed_triggers_and_the_oldest_callers_are_forgotten():
    callers = list(map(str, range(1001)))
    record = appends.taken_as_served(Appends(), {"in": ["a", "b"], "other": ["a"], CALLERS: callers})
    kept = appends.without_consumed(record, {"in": ["b", "c"]}).served
    assert (kept["in"], kept["other"]) == ({"b": True}, {"a": True})
    assert ("0" in kept[CALLERS], "1" in kept[CALLERS]) == (False, True)
