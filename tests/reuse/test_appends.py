"""What a blind append has served, by its record and its table."""

import pytest
from msgspec.structs import replace

from runner.records import CALLERS, Appends
from runner.reuse import appends
from runner.warehouse.base import Description

MISSING = Description("missing", "")


def table(rows, content=None):
    return Description("table", "stamp", content=content or f"{rows} rows", rows=rows)


def adding_b(replaces=False):
    """`a` has put two rows in the table, and the statement for `b` has begun."""
    first = appends.landed(appends.begun(Appends(), {"in": ["a"]}, MISSING, False), table(2))
    return appends.begun(first, {"in": ["b"]}, table(2), replaces)


def served(record, now):
    return appends.settle(record, now).served.get("in", {})


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (table(2), {"a": True}),
        (table(3), {"a": True, "b": True}),
        (table(1), {"a": True, "b": False}),
        (table(None), {"a": True, "b": False}),
        (table(0), {}),
        (MISSING, {}),
    ],
)
def test_after_a_kill(now, expected):
    assert served(adding_b(), now) == expected


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (table(4), {"a": True, "b": True}),
        (table(9), {"a": True, "b": True}),
        (table(2), {"a": True}),
        (table(2, "two others"), {"a": False, "b": False}),
        (table(3), {"a": False, "b": False}),
    ],
)
def test_after_its_rows_landed_and_a_hook_failed(now, expected):
    assert served(appends.failed(adding_b(), table(4)), now) == expected


def test_rows_that_come_after_a_failed_statement_may_be_anyones():
    failed = appends.failed(adding_b(), table(2))
    assert (served(failed, table(2)), served(failed, table(3))) == ({"a": True}, {"a": True, "b": False})


def test_a_retention_hook_that_took_out_as_many_rows_as_went_in_leaves_it_in_doubt():
    rolled, in_doubt = table(2, "two newer"), {"a": True, "b": False}
    assert served(adding_b(), rolled) == served(appends.failed(adding_b(), rolled), rolled) == in_doubt
    assert served(appends.failed(adding_b(), table(2)), rolled) == {"a": True}


def test_a_refresh_that_landed_forgets_only_the_triggers_that_it_could_not_see():
    refreshing = adding_b(replaces=True)
    assert (served(refreshing, table(2)), served(refreshing, table(2, "new"))) == ({"a": True}, {"a": True, "b": True})
    assert served(replace(refreshing, reads_triggers=True), table(2, "new")) == {"b": True}


def test_consumed_triggers_and_the_oldest_callers_are_forgotten():
    callers = list(map(str, range(1001)))
    record = appends.taken_as_served(Appends(), {"in": ["a", "b"], "other": ["a"], CALLERS: callers})
    kept = appends.without_consumed(record, {"in": ["b", "c"]}).served
    assert (kept["in"], kept["other"]) == ({"b": True}, {"a": True})
    assert ("0" in kept[CALLERS], "1" in kept[CALLERS]) == (False, True)
