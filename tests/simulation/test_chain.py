"""A job that waits for two feeds and then starts another, killed at every point and under random faults."""

import itertools
import json
from collections import Counter

import pytest

from runner.coordination import trigger
from runner.run import requests
from runner.run.requests import Requests
from runner.run.stages import Run
from tests.simulation.cloud import FEEDS, NEXT, Cloud
from tests.simulation.schedules import CHAIN, CHAINED, play
from tests.simulation.warehouse import HOOK, LOG, OTHER

ORDERS, STOCK = "c/orders", "d/stock.done"
ALREADY_SERVED, WRITE, CONSUME = Requests.already_served, Run.write_next_triggers, Run.consume


@pytest.fixture
def cloud():
    with Cloud() as cloud:
        yield cloud
        assert not cloud.violations


def upload(cloud, *names):
    for name in names or (ORDERS, STOCK):
        cloud.upload(name)


def pending(cloud):
    return [each.name for each in cloud.pending(FEEDS)]


def rows(cloud):
    return len(cloud.warehouse.tables[LOG].rows)


def run_with_fault(cloud, fault, verb, name, **job):
    cloud.fault = lambda run, *call: fault if call[0] == verb and call[1].endswith(name) else None
    run = cloud.run(**CHAINED | job)
    cloud.fault = lambda *_: None
    return run


def crash_everywhere(then_uploaded):
    """Give each cloud after a run was killed at another storage call, and two more executions have followed."""
    with Cloud() as cloud:
        upload(cloud)
        cloud.start(**CHAINED)
        cloud.finish()
    for point, fault in itertools.product(reversed(range(cloud.calls)), ["crash before", "crash after"]):
        with Cloud() as cloud:
            upload(cloud)
            faults = itertools.chain([None] * point, [fault], itertools.repeat(None))
            cloud.fault = lambda *_, faults=faults: next(faults)
            first = cloud.start(**CHAINED)
            cloud.finish()
            assert first.outcome == "killed"
            for name in then_uploaded:
                cloud.upload(name)
            for _ in range(2):
                cloud.start(**CHAINED)
                cloud.finish()
            yield cloud


def test_no_crash_loses_the_next_job_leaves_a_feed_or_appends_twice():
    markers = Counter()
    for cloud in crash_everywhere([]):
        assert (cloud.violations, pending(cloud), rows(cloud), len(cloud.pending(NEXT))) == ([], [], 2, 1)
        markers[len(cloud.markers)] += 1
    # Only a crash between the marker and the record of it writes it again.
    assert set(markers) == {1, 2}
    assert markers[2] <= 6


@pytest.mark.parametrize("again", [ORDERS, STOCK])
def test_no_crash_leaves_a_half_for_a_later_upload_to_complete(again):
    left = set()
    for cloud in crash_everywhere([again]):
        assert (cloud.violations, len(cloud.pending(NEXT))) == ([], 1)
        left.add(tuple(pending(cloud)))
    # The upload joins a request that was not complete, and else waits for the other feed.
    assert left == {(), (again,)}


@pytest.mark.thorough
def test_the_promises_hold_in_every_schedule():
    seen = Counter()
    for seed in range(150):
        violations, outcomes = play(seed, CHAIN)
        assert not violations, f"seed {seed}"
        seen.update(outcomes)
    assert set(seen) >= {"succeeded", "idle", "busy", "failed", "stopped", "killed"}


def _count_leftovers_as_new(patch):
    patch.setattr(Requests, "already_served", lambda *args: (ALREADY_SERVED(*args)[0], []))


def _take_any_feed_for_all(patch):
    missing = trigger.Triggers.missing
    patch.setattr(trigger.Triggers, "missing", lambda self, entries: [] if entries else missing(self, entries))


def _write_the_marker_last(patch):
    def consume_then_write(run, served):
        CONSUME(run, served)
        run.write_later()

    def put_off(run, *args):
        run.write_later = lambda: WRITE(run, *args)

    patch.setattr(Run, "write_next_triggers", put_off)
    patch.setattr(Run, "consume", consume_then_write)


@pytest.mark.parametrize(
    ("remove", "symptom"),
    [
        (_count_leftovers_as_new, "built with a feed missing or used up"),
        (_take_any_feed_for_all, "built with a feed missing or used up"),
        (_write_the_marker_last, "consumed before the next job was started"),
    ],
)
def test_removing_a_safeguard_turns_it_red(monkeypatch, remove, symptom):
    remove(monkeypatch)
    clouds = (cloud for again in (STOCK, ORDERS) for cloud in crash_everywhere([again]))
    assert any(symptom in violation for cloud in clouds for violation in cloud.violations)


def test_it_is_idle_and_writes_nothing_until_both_are_there(cloud):
    upload(cloud, STOCK)
    run = cloud.run(**CHAINED)
    assert (run.outcome, run.workers, cloud.markers, pending(cloud)) == ("idle", [], [], [STOCK])
    assert str(run.ending).startswith("No trigger at gs://sim/c/orders. ")
    late = cloud.run(**CHAINED, DBT_RUNNER_WAIT="1m")
    assert str(late.ending).startswith("No trigger came to gs://sim/c/orders in 1 min")


def test_a_wait_goes_on_after_it_has_cleared_a_leftover(cloud):
    upload(cloud)
    run_with_fault(cloud, "crash before", "delete", STOCK)
    upload(cloud, ORDERS)
    waiting = cloud.start(**CHAINED, DBT_RUNNER_WAIT="1h")
    cloud.advance(60)
    assert (pending(cloud), waiting.workers, waiting.ended_at) == ([ORDERS], [], None)
    upload(cloud, STOCK)
    cloud.finish()
    assert (waiting.outcome, pending(cloud), rows(cloud), len(cloud.markers)) == ("succeeded", [], 4, 2)


def test_the_order_of_the_list_does_not_make_another_request(cloud):
    upload(cloud)
    cloud.warehouse.fails = lambda node: node == HOOK
    orders = [FEEDS, FEEDS[::-1], FEEDS * 2, FEEDS[::-1]]
    assert [cloud.run(**CHAINED | {"trigger": each}).outcome for each in orders] == ["failed"] * 3 + ["held"]
    assert (rows(cloud), cloud.markers) == (2, [])
    cloud.warehouse.fails = lambda node: False
    upload(cloud, ORDERS)
    assert (cloud.run(**CHAINED).outcome, rows(cloud), pending(cloud)) == ("succeeded", 3, [])


def kill_after_marker(cloud):
    upload(cloud)
    assert run_with_fault(cloud, "crash after", "write", NEXT).outcome == "killed"


def appended_by_next_job(cloud):
    """How many rows its blind append gains from the pending marker."""
    before = rows(cloud)
    assert (cloud.run(NEXT, DBT_SELECT="log").outcome, cloud.pending(NEXT)) in (("succeeded", []), ("idle", []))
    return rows(cloud) - before


def test_a_marker_that_is_written_twice_is_one_trigger_to_the_next_jobs_append(cloud):
    kill_after_marker(cloud)
    assert appended_by_next_job(cloud) == 1
    # Whatever comes between.
    cloud.upload(NEXT)
    assert appended_by_next_job(cloud) == 1
    assert (cloud.run(**CHAINED).outcome, len(cloud.markers)) == ("succeeded", 2)
    assert appended_by_next_job(cloud) == 0
    upload(cloud)
    cloud.run(**CHAINED)
    assert appended_by_next_job(cloud) == 1


def test_a_marker_that_is_written_twice_starts_one_build(cloud):
    kill_after_marker(cloud)
    assert appended_by_next_job(cloud) == 1
    cloud.run(**CHAINED)
    cloud.warehouse.fails = lambda node: True
    assert (cloud.run(NEXT, DBT_SELECT="log apart").outcome, cloud.pending(NEXT)) == ("idle", [])


def test_a_marker_that_is_written_again_keeps_the_news_of_the_one_that_it_replaces(cloud):
    kill_after_marker(cloud)
    assert appended_by_next_job(cloud) == 1
    cloud.upload(NEXT)
    cloud.run(**CHAINED)
    assert appended_by_next_job(cloud) == 1


def test_a_marker_that_is_written_again_makes_up_no_set_with_another_feed(cloud):
    both = {"trigger": [NEXT, "b/"], "DBT_SELECT": "apart"}
    kill_after_marker(cloud)
    cloud.upload("b/x.done")
    assert cloud.run(**both).outcome == "succeeded"
    # Whatever sets come between.
    upload(cloud, NEXT, "b/z.done")
    assert cloud.run(**both).outcome == "succeeded"
    cloud.run(**CHAINED)
    cloud.upload("b/y.done")
    assert (cloud.run(**both).outcome, cloud.pending(NEXT), len(cloud.pending("b/"))) == ("idle", [], 1)


def test_a_run_key_that_rebuilds_is_a_new_arrival_among_feeds_but_adds_no_rows(cloud):
    job = CHAINED | {"trigger": None, "DBT_SELECT": "other", "DBT_RUNNER_RUN_KEY": "monday"}
    for _ in range(2):
        cloud.warehouse.tables.pop(OTHER, None)
        cloud.run(**job)
        cloud.upload("b/x.done")
        assert cloud.run(trigger=[NEXT, "b/"], DBT_SELECT="apart").outcome == "succeeded"
    added = []
    cloud.run(None, DBT_SELECT="log")
    for _ in range(2):
        del cloud.warehouse.tables[OTHER]
        cloud.run(**job)
        added.append(appended_by_next_job(cloud))
    assert added == [1, 0]


def test_a_run_key_that_rebuilds_pairs_with_another_that_does_but_with_no_new_request(cloud):
    def feed(marker, key):
        cloud.warehouse.tables.pop(OTHER, None)
        own = {"DBT_RUNNER_RUN_KEY": marker + key, "DBT_RUNNER_NEXT_TRIGGER": f"gs://sim/{marker}"}
        assert cloud.run(**CHAINED | own | {"trigger": None, "DBT_SELECT": "other"}).outcome == "succeeded"
        return cloud.run(trigger=[NEXT, "z/ready"], DBT_SELECT="apart").outcome

    for _ in range(2):
        assert [feed(NEXT, "monday"), feed("z/ready", "monday")] == ["idle", "succeeded"]
    assert [feed(NEXT, "monday"), feed("z/ready", "tuesday"), feed(NEXT, "tuesday")] == ["idle", "idle", "succeeded"]


def test_a_rebuild_under_a_run_key_passes_down_a_chain(cloud):
    first = CHAINED | {"trigger": None, "DBT_SELECT": "other", "DBT_RUNNER_RUN_KEY": "monday"}
    first["DBT_RUNNER_NEXT_TRIGGER"] = "gs://sim/z/ready"
    second = CHAINED | {"trigger": "z/ready", "DBT_SELECT": "apart"}
    for _ in range(2):
        cloud.warehouse.tables.pop(OTHER, None)
        runs = cloud.run(**first), cloud.run(**second), cloud.run(NEXT, DBT_SELECT="apart")
        assert [run.outcome for run in runs] == ["succeeded"] * 3


@pytest.mark.parametrize(("remembered", "builds"), [(2, False), (1, True)])
def test_a_job_remembers_only_the_last_requests_that_were_announced(cloud, monkeypatch, remembered, builds):
    monkeypatch.setattr(requests, "_MOST_HEARD", remembered)
    markers = []
    for _ in range(2):
        upload(cloud)
        cloud.run(**CHAINED)
        markers.append(cloud.objects[NEXT].data)
        assert cloud.run(NEXT, DBT_SELECT="apart").outcome == "succeeded"
    cloud.upload(NEXT, markers[0])
    assert bool(cloud.run(NEXT, DBT_SELECT="apart").built) == builds


def test_a_run_key_that_is_killed_after_it_has_rebuilt_still_makes_the_next_job_build(cloud):
    job = CHAINED | {"trigger": None, "DBT_SELECT": "other", "DBT_RUNNER_RUN_KEY": "monday"}
    cloud.warehouse.load_source = lambda: 0
    cloud.run(**job)
    assert "apart" in cloud.run(NEXT, DBT_SELECT="apart").built
    del cloud.warehouse.tables[OTHER]
    assert run_with_fault(cloud, "crash before", "write", NEXT, **job).outcome == "killed"
    cloud.run(**job)
    assert "apart" in cloud.run(NEXT, DBT_SELECT="apart").built


def test_two_markers_of_one_request_are_two_triggers(cloud):
    upload(cloud)
    cloud.run(**CHAINED | {"DBT_RUNNER_NEXT_TRIGGER": f'["gs://sim/{NEXT}", "gs://sim/z/ready"]'})
    assert cloud.objects[NEXT].data != cloud.objects["z/ready"].data


def test_a_next_job_that_is_building_runs_again(cloud):
    cloud.upload(NEXT, b"")
    cloud.warehouse.seconds = lambda node: 60 if node.endswith("apart") else 0.3
    second = cloud.start(NEXT, DBT_SELECT="apart")
    cloud.until(lambda: cloud.warehouse.running)
    upload(cloud)
    first = cloud.run(**CHAINED)
    assert (first.ended_at < second.ended_at, second.outcome) == (True, "succeeded")
    assert [each.generation for each in cloud.pending(NEXT)] == cloud.markers


def test_a_lost_reply_does_not_write_the_marker_twice(cloud):
    upload(cloud)
    faults = iter(["lost reply"])
    cloud.fault = lambda run, *call: next(faults, None) if call == ("write", NEXT) else None
    assert (cloud.run(**CHAINED).outcome, len(cloud.markers)) == ("succeeded", 1)


def test_a_retry_writes_only_the_marker_that_failed_and_builds_nothing(cloud):
    upload(cloud)
    both = {"DBT_RUNNER_NEXT_TRIGGER": f'["gs://sim/{NEXT}", "gs://sim/z/ready"]'}
    for _ in range(2):
        assert (run_with_fault(cloud, "error", "write", "z/ready", **both).outcome, len(pending(cloud))) == ("error", 2)
    retry = cloud.run(**CHAINED | both)
    assert (retry.outcome, retry.built, len(cloud.markers), pending(cloud)) == ("succeeded", [], 2, [])


def test_an_upload_after_a_kill_is_announced_apart_from_the_request_that_was_complete(cloud):
    kill_after_marker(cloud)
    assert appended_by_next_job(cloud) == 1
    upload(cloud, ORDERS)
    assert (cloud.run(**CHAINED).built, pending(cloud), appended_by_next_job(cloud)) == ([], [ORDERS], 0)


@pytest.mark.parametrize("later", [{}, {"DBT_VARS": "day: 2"}])
@pytest.mark.parametrize("job", [{}, {"DBT_RUNNER_RUN_KEY": "monday"}])
def test_a_retry_on_another_day_announces_the_same_request(cloud, job, later):
    job = CHAINED | job | {"DBT_SELECT": "other"} | ({"trigger": None} if job and not later else {})
    cloud.run(None, DBT_SELECT="log")
    upload(cloud)
    assert run_with_fault(cloud, "crash after", "write", NEXT, **job).outcome == "killed"
    assert appended_by_next_job(cloud) == 1
    cloud.advance(25 * 3600)
    cloud.run(**job | later)
    assert appended_by_next_job(cloud) == 0


@pytest.mark.parametrize("feeds", [FEEDS, None])
def test_a_completed_run_key_writes_the_marker_again_only_for_a_table_that_it_rebuilt(cloud, feeds):
    job = CHAINED | {"trigger": feeds, "DBT_SELECT": "other", "DBT_RUNNER_RUN_KEY": "monday"}
    upload(cloud)
    # From here on no upload moves the source, so that the tables still stand.
    cloud.warehouse.load_source = lambda: 0
    cloud.run(**job)
    upload(cloud, ORDERS)
    assert ([cloud.run(**job).built for _ in range(2)], len(cloud.markers)) == ([["end"]] * 2, 1)
    del cloud.warehouse.tables[OTHER]
    assert run_with_fault(cloud, "crash before", "write", NEXT, **job).outcome == "killed"
    assert (cloud.run(**job).outcome, len(cloud.markers)) == ("succeeded", 2)
    assert ORDERS in pending(cloud)


@pytest.mark.parametrize(("name", "value"), [("DBT_TARGET", "%s"), ("DBT_RUNNER_BEFORE", "run-operation load_%s")])
def test_two_loads_under_one_run_key_are_two_requests_to_the_next_job(cloud, name, value):
    cloud.run(None, DBT_SELECT="log")
    appended = []
    for place in ("eu", "us", "us"):
        job = {"DBT_SELECT": "other", "trigger": None, name: value % place}
        cloud.run(**CHAINED | job, DBT_RUNNER_RUN_KEY="monday")
        appended.append(appended_by_next_job(cloud))
    assert appended == [1, 1, 0]


@pytest.mark.parametrize("key", ["env", "variables"])
def test_two_values_of_a_variable_under_one_run_key_are_two_requests_to_the_next_job(cloud, key):
    cloud.run(None, DBT_SELECT="log")
    appended = []
    for dataset in ("eu", "us", "us"):
        record = json.dumps({"select": "other", key: {"DBT_BIGQUERY_DATASET": dataset}})
        job = {"DBT_BIGQUERY_DATASET": dataset, "DBT_RUNNER_DEPLOYED": record, "DBT_RUNNER_RUN_KEY": "monday"}
        cloud.run(**CHAINED | {"DBT_SELECT": "other", "trigger": None} | job)
        appended.append(appended_by_next_job(cloud))
    assert appended == [1, 1, 0]
