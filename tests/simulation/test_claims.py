"""Jobs side by side, one scenario each."""

import json

import pytest

from runner.coordination.lease import Holder
from runner.store import Store
from runner.store.documents import save
from runner.store.location import Location
from tests.simulation.cloud import BOARD, TTL, Bucket, Cloud
from tests.simulation.scheduler import Process
from tests.simulation.test_scenarios import start_and_reach
from tests.simulation.warehouse import APART, HOOK, MART, OTHER, STAGE


@pytest.fixture
def cloud():
    with Cloud() as cloud:
        cloud.upload("a/ready")
        yield cloud
        assert not cloud.violations


def waits_of(cloud, run):
    status = cloud.document(f"{run.execution.run_id}/status.json")[1]
    return [(wait["what"], wait["run_id"]) for wait in status.get("waits", [])]


def test_a_job_with_no_table_in_common_does_not_wait(cloud):
    long, short = start_and_reach(cloud, MART, seconds=600), cloud.start(None, DBT_SELECT="apart")
    cloud.finish()
    assert (short.built, waits_of(cloud, short)) == (["apart", "end"], [])
    assert short.ended_at < long.ended_at - 500


def test_a_current_table_is_shared_with_an_earlier_reader(cloud):
    long, short = start_and_reach(cloud, MART, seconds=600), cloud.start(None, DBT_SELECT="other")
    cloud.finish()
    assert short.built == ["other", "end"]
    assert short.ended_at < long.ended_at - 500


def test_a_writer_waits_for_an_earlier_reader_and_builds_other_nodes_meanwhile(cloud):
    long = start_and_reach(cloud, MART, seconds=60)
    short = cloud.start(None, DBT_SELECT="other apart", DBT_VARS="region: eu")
    cloud.advance(20)
    assert (short.built, short.said("lock")) == (["apart"], "Waiting for stage. Run run-0 has it.")
    cloud.finish()
    assert (long.outcome, short.outcome, waits_of(cloud, short)[0]) == ("succeeded", "succeeded", ("stage", "run-0"))


def test_two_jobs_that_start_together_build_a_shared_table_once(cloud):
    runs = [cloud.start(), cloud.start(None, DBT_SELECT="other")]
    cloud.finish()
    assert [run.outcome for run in runs] == ["succeeded"] * 2
    assert [query.node for query in cloud.warehouse.queries].count(STAGE) == 1


@pytest.mark.parametrize(
    ("is_awaited", "order"),
    [(False, ["stage", "check", "other", "apart", "mart"]), (True, ["stage", "apart", "check", "other", "mart"])],
)
def test_what_another_run_waits_for_goes_first_and_then_the_longest_path(cloud, is_awaited, order):
    cloud.warehouse.seconds = lambda node: {OTHER: 100, APART: 50}.get(node, 10)
    cloud.run(None, DBT_SELECT="apart mart other")
    cloud.warehouse.load_source()
    first = cloud.start(None, DBT_SELECT="apart mart other")
    cloud.advance(3)
    if is_awaited:
        cloud.start(None, DBT_SELECT="apart")
    cloud.finish()
    assert first.built == [*order, "end"]


def test_a_dead_runs_jobs_are_cancelled_before_its_tables_are_touched(cloud):
    cloud.kill(start_and_reach(cloud, STAGE, seconds=600))
    other = cloud.run(None, DBT_SELECT="other")
    assert (other.outcome, other.said("cancel")) == ("succeeded", "Cancelled 1 BigQuery job of an earlier run.")
    assert TTL < other.ended_at - other.started_at < 60


def test_a_wait_that_times_out_uses_up_no_attempt(cloud):
    start_and_reach(cloud, STAGE, seconds=600, trigger=None, DBT_SELECT="other")
    for _ in range(3):
        run = cloud.start(DBT_RUNNER_LOCK_WAIT="5s", DBT_RUNNER_MAX_ATTEMPTS="1")
        cloud.until(lambda run=run: run.ending)
        assert run.outcome == "timed_out"


def test_a_stop_ends_a_run_that_is_waiting_within_eight_seconds(cloud):
    start_and_reach(cloud, STAGE, seconds=600)
    waiting = cloud.start(None, DBT_SELECT="other")
    cloud.advance(20)
    stopped_at = cloud.time
    cloud.stop(waiting)
    cloud.until(lambda: waiting.ending)
    assert (waiting.outcome, waiting.ended_at - stopped_at < 7.2) == ("stopped", True)


def test_hooks_take_turns_whatever_the_tickets(cloud):
    cloud.warehouse.seconds = lambda node: {HOOK: 20, APART: 5}.get(node, 0.1)
    runs = [cloud.start(None, DBT_SELECT="apart"), cloud.start()]
    cloud.finish()
    first, second = (query for query in cloud.warehouse.queries if query.node == HOOK)
    assert second.ends_at - first.ends_at >= 20
    assert runs[1].ended_at < runs[0].ended_at


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_lost_board_is_made_again_from_the_leases(cloud, loss):
    first = start_and_reach(cloud, STAGE, seconds=100)
    cloud.objects.pop(BOARD) if loss == "deleted" else cloud.put(BOARD, b"{")
    second = cloud.run(None, DBT_SELECT="other", DBT_VARS="region: eu")
    assert (first.outcome, second.outcome) == ("succeeded", "succeeded")


def test_no_run_begins_while_the_released_version_holds_its_lock(cloud):
    """The released version renews one lock for the whole store, and here dies with a query running."""
    process = Process(cloud.scheduler)
    holder = type("Released", (), {"process": process, "workers": []})
    store = Store(Bucket(cloud, holder, Location("sim", "_dbt_runner/")), process)
    cloud.warehouse.seconds = lambda _: 1000
    cloud.warehouse.begin(OTHER, "old", 0, "{}", ())
    cloud.warehouse.seconds = lambda _: 1

    def renew():
        for _ in range(50):
            save(
                store,
                "lock.json",
                Holder("old", 0, None, "", TTL, jobs=[{"id": "old", "project": "p", "location": None}]),
                None,
            )
            process.sleep(2)

    process.spawn(renew)
    cloud.advance(1)
    run = cloud.start(None, DBT_SELECT="apart")
    cloud.advance(95)
    assert (run.workers, run.said("lock")) == ([], "Waiting for the store's lock. Run old has it.")
    cloud.finish()
    assert (run.outcome, run.said("cancel")) == ("succeeded", "Cancelled 1 BigQuery job of an earlier run.")
    assert json.loads(cloud.objects[BOARD].data)["format"] == 2


def test_a_lone_run_is_never_throttled_and_eight_all_get_their_tickets(cloud):
    cloud.run()
    assert not cloud.throttled
    for number in range(8):
        cloud.upload(f"job{number}/ready")
    runs = [cloud.start(f"job{number}/ready") for number in range(8)]
    cloud.finish()
    assert sorted(run.workers[0].ticket for run in runs if run.outcome == "succeeded") == list(range(2, 10))
